#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "core/file.h"
#include "core/memory/memory_budget.h"
#include "core/tensor/delta.h"
#include "proto/checkpoint.pb.h"
#include "sluice/variable.h"

// One server's file: a header, a preamble, arrays with checksums, and a manifest that describes
// them. docs/formats.md has the layout.
namespace sluice::checkpoint {

inline constexpr uint32_t kFormatVersion = 2;

class FileReader;

struct WrittenFile {
  uint64_t size = 0;
  uint64_t manifest_checksum = 0;
};

// Not thread-safe. The first error sticks, and Finish returns it.
class FileWriter {
 public:
  FileWriter(BufferedWriter out, const v1::Preamble& preamble);

  // Requires host memory.
  v1::Array Add(const std::string& name, const Variable& variable);
  // Adds an array of another file, a block at a time. An error is one of reading that.
  absl::StatusOr<v1::Array> Copy(const FileReader& from, v1::Array array);
  bool ok() const { return status_.ok(); }

  absl::StatusOr<WrittenFile> Finish(const v1::Manifest& manifest);

 private:
  v1::Blob AddBlob(std::span<const std::byte> bytes);
  void Write(std::span<const std::byte> bytes);

  BufferedWriter out_;
  absl::Status status_;
};

// Damage is DATA_LOSS, and its message does not name the file. Thread-safe.
class FileReader {
 public:
  enum class Checksums { kVerify, kIgnore };

  // Refuses a newer format with FAILED_PRECONDITION.
  static absl::StatusOr<FileReader> Open(const std::string& path,
                                         Checksums checksums = Checksums::kVerify);

  // Reads no more of the file than that.
  static absl::StatusOr<v1::Preamble> ReadPreambleOf(const std::string& path);

  uint32_t version() const { return version_; }
  const v1::Preamble& preamble() const { return preamble_; }
  uint64_t manifest_checksum() const { return manifest_checksum_; }
  const v1::Manifest& manifest() const { return manifest_; }
  v1::Manifest TakeManifest() { return std::exchange(manifest_, {}); }
  uint64_t size() const { return size_; }

  absl::StatusOr<Variable> Read(const v1::Array& array, const MemoryBudget& budget) const;
  absl::StatusOr<LoDTensor> ReadTensor(const v1::Array& array, const MemoryBudget& budget) const;
  // Verifies the checksum of every array.
  absl::Status Verify() const { return VerifyBlobsIn(manifest_); }
  // Reads each block of `blob` into what `memory` gives for its offset, passes it to `use`,
  // and verifies the checksum at the end.
  absl::Status ReadBlocks(const v1::Blob& blob,
                          absl::FunctionRef<std::byte*(uint64_t offset)> memory,
                          absl::FunctionRef<void(std::span<const std::byte>)> use) const;

 private:
  FileReader(File file, uint64_t size, Checksums checksums)
      : file_(std::move(file)), size_(size), checksums_(checksums) {}

  static absl::StatusOr<FileReader> OpenFront(const std::string& path, Checksums checksums);
  absl::Status VerifyBlobsIn(const google::protobuf::Message& message) const;
  absl::Status ReadHeader();
  absl::Status ReadPreamble();
  absl::Status ReadManifest();
  absl::Status ReadMessage(uint64_t offset, uint64_t size, uint64_t checksum, const char* what,
                           google::protobuf::MessageLite& message) const;
  absl::StatusOr<Buffer> ReadBlob(const v1::Blob& blob, const MemoryBudget& budget) const;

  File file_;
  uint64_t size_;
  Checksums checksums_;
  uint32_t version_ = 0;
  v1::Preamble preamble_;
  uint64_t manifest_checksum_ = 0;
  v1::Manifest manifest_;
};

// `saved` is the array of a delta, which is for a tensor of that dtype and size.
absl::StatusOr<Delta> ParseDelta(DType dtype, uint64_t tensor_bytes, const Variable& saved);

// An array in a file that stays open.
struct SavedArray {
  std::shared_ptr<const FileReader> file;
  v1::Array array;
};

}  // namespace sluice::checkpoint
