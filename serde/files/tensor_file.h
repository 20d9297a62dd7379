#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/variable.h"

// Variables to and from .npy, safetensors and Paddle's files. docs/formats.md describes them.
namespace sluice {

enum class FileFormat { kNpy, kSafetensors, kPaddle };

// "npy", "safetensors" or "paddle".
std::string_view NameOf(FileFormat format);

// One variable of a file, checked, with its bytes still in the file.
struct TensorRecord {
  // If the format has no names, this is the record's position, padded so that names sort in file
  // order.
  std::string name;
  VariableKind kind = VariableKind::kLoDTensor;
  DType dtype = DType::kFloat32;
  Dims dims;
  LoD lod;
  int64_t height = 0;
  bool big_endian = false;
  bool column_major = false;
  std::span<const std::byte> elements;
  std::span<const std::byte> rows;
};

// The contents of a file whose format is told from its bytes. Opening reads only the headers.
class TensorFile {
 public:
  // Maps the file, so it must not shrink while this object or a View is alive.
  static absl::StatusOr<TensorFile> Open(const std::string& path);
  // Does the same for bytes in host memory. Any bytes give either records or an error.
  static absl::StatusOr<TensorFile> Parse(Buffer bytes);

  FileFormat format() const { return format_; }
  const std::vector<TensorRecord>& records() const { return records_; }

  // Reads one of records() into memory of its own, row-major and little-endian.
  absl::StatusOr<Variable> Read(const TensorRecord& record) const;
  // Like Read, but the result is read-only, and is not copied if the file's layout allows that.
  absl::StatusOr<Variable> View(const TensorRecord& record) const;
  // Takes the record's elements out of this process's resident memory. They stay readable.
  void Unload(const TensorRecord& record) const;

 private:
  TensorFile() = default;

  Buffer bytes_;
  bool mapped_ = false;
  FileFormat format_ = FileFormat::kNpy;
  std::vector<TensorRecord> records_;
};

// Every variable of the file, in memory of its own.
absl::StatusOr<std::vector<NamedVariable>> ReadTensorFile(const std::string& path);

// The format that the extension asks for. Paddle names its files after variables, so an extension
// that is not known means kPaddle, and that of another well-known format is an error.
absl::StatusOr<FileFormat> FormatOfPath(const std::string& path);

// Replaces `path` whole or not at all. Fails if the format would lose something other than names,
// such as LoD in .npy. Paddle's records are written in the order given.
absl::Status WriteTensorFile(const std::string& path, const std::vector<NamedVariable>& variables,
                             std::optional<FileFormat> format = {});

}  // namespace sluice
