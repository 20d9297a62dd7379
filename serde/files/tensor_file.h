#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/variable.h"

// Variables to and from .npy, .npz, safetensors and Paddle's files. docs/formats.md describes them.
namespace sluice {

// The last is only read.
enum class FileFormat { kNpy, kSafetensors, kPaddle, kNpz };

// "npy", "safetensors", "paddle" or "npz".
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
  // Holds those two, and says whether it is a mapping.
  Buffer source;
  bool mapped = false;
  // If not OK, why this one cannot be read. Then only its name counts.
  absl::Status fault;
};

// The name by which a scope keeps the metadata of a safetensors file, as bytes of JSON. Listings
// leave it out, and a safetensors file takes a variable of this name into its header.
inline constexpr char kMetadataVariable[] = "__safetensors_metadata__";
inline bool IsMetadataName(std::string_view path) {
  return path.substr(path.rfind('/') + 1) == kMetadataVariable;
}

// The contents of a file whose format is told from its bytes. Opening reads only the headers, but
// unpacks all of a .npz file.
class TensorFile {
 public:
  // Maps the file, so it must not shrink while this object or a View is alive. `path` may also be
  // the index of sharded safetensors, or a folder of which FindModelIn knows the file.
  static absl::StatusOr<TensorFile> Open(const std::string& path);
  // Does the same for bytes in host memory. Any bytes give either records or an error.
  static absl::StatusOr<TensorFile> Parse(const Buffer& bytes);

  FileFormat format() const { return format_; }
  const std::vector<TensorRecord>& records() const { return records_; }
  // The value for kMetadataVariable, if the file has one.
  std::optional<LoDTensor> metadata() const;

  // Reads one of records() into memory of its own, row-major and little-endian.
  absl::StatusOr<Variable> Read(const TensorRecord& record) const;
  // Like Read, but the result is read-only, and is not copied if the file's layout allows that.
  absl::StatusOr<Variable> View(const TensorRecord& record) const;
  // Takes the record's elements out of this process's resident memory. They stay readable.
  void Unload(const TensorRecord& record) const;

 private:
  TensorFile() = default;

  static absl::StatusOr<TensorFile> OpenOne(const std::string& path);
  static absl::StatusOr<TensorFile> OpenShards(const std::string& index);

  FileFormat format_ = FileFormat::kNpy;
  std::vector<TensorRecord> records_;
  std::string metadata_;
};

// The folder's only index of sharded safetensors, or without any its model.safetensors.
std::optional<std::string> FindModelIn(const std::string& folder);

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
