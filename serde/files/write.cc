#include <filesystem>

#include "absl/strings/ascii.h"
#include "core/tensor/copy.h"
#include "core/text.h"
#include "serde/files/file_io.h"
#include "serde/files/formats.h"
#include "serde/files/tensor_file.h"

namespace sluice {
namespace {

absl::StatusOr<Variable> StorableValue(const NamedVariable& variable) {
  if (const auto* tensor = std::get_if<LoDTensor>(&variable.value)) return ToHost(*tensor);
  const auto* sparse = std::get_if<SelectedRows>(&variable.value);
  if (sparse == nullptr) {
    return InvalidArgument(Quote(variable.name), " is an NCCL id, which no tensor file holds");
  }
  ASSIGN_OR_RETURN(LoDTensor value, ToHost(sparse->value()));
  return SelectedRows::Wrap(sparse->rows_buffer(), sparse->height(), std::move(value));
}

absl::Status WriteAs(FileFormat format, const std::string& path,
                     std::vector<NamedVariable> variables) {
  if (format == FileFormat::kNpz) return InvalidArgument("cannot write .npz files");
  for (NamedVariable& variable : variables) {
    ASSIGN_OR_RETURN(variable.value, StorableValue(variable));
  }
  constexpr std::array kEncoders = {files::EncodeNpy, files::EncodeSafetensors,
                                    files::EncodePaddle};
  ASSIGN_OR_RETURN(const files::Pieces pieces, kEncoders[static_cast<size_t>(format)](variables));
  return files::ReplaceFile(path, pieces);
}

}  // namespace

absl::StatusOr<LoDTensor> files::PlainTensor(const NamedVariable& variable, FileFormat format) {
  const auto* tensor = std::get_if<LoDTensor>(&variable.value);
  if (tensor != nullptr && tensor->lod().empty()) return *tensor;
  return InvalidArgument(Quote(variable.name), tensor != nullptr ? " has LoD" : " is SelectedRows",
                         ", which ", NameOf(format),
                         " cannot hold; write a Paddle file, such as one ending in .pdtensor");
}

std::string_view NameOf(FileFormat format) {
  constexpr std::array<std::string_view, 4> kFormatNames = {"npy", "safetensors", "paddle", "npz"};
  return kFormatNames[static_cast<size_t>(format)];
}

absl::StatusOr<FileFormat> FormatOfPath(const std::string& path) {
  const std::string extension =
      absl::AsciiStrToLower(std::filesystem::path(path).extension().string());
  if (extension == ".npy") return FileFormat::kNpy;
  if (extension == ".safetensors") return FileFormat::kSafetensors;
  for (const char* other : {".npz", ".pt", ".pth", ".pkl", ".pdparams", ".ckpt", ".onnx", ".gguf",
                            ".h5", ".csv", ".tsv", ".txt", ".json", ".gz", ".safetensor"}) {
    if (extension == other) {
      return InvalidArgument(path, ": cannot write ", extension,
                             " files; use .npy, .safetensors or .pdiparams");
    }
  }
  return FileFormat::kPaddle;
}

absl::Status WriteTensorFile(const std::string& path, const std::vector<NamedVariable>& variables,
                             std::optional<FileFormat> format) {
  if (!format.has_value()) {
    ASSIGN_OR_RETURN(format, FormatOfPath(path));
  }
  return Annotate(WriteAs(*format, path, variables), path);
}

}  // namespace sluice
