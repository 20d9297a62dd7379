#pragma once

#include <cstdint>
#include <string>

#include "core/file.h"
#include "core/memory/memory_budget.h"
#include "proto/checkpoint.pb.h"
#include "sluice/variable.h"

// One server's file: a header, arrays with checksums, and a manifest that describes them.
// docs/checkpoints.md has the layout.
namespace sluice::checkpoint {

inline constexpr uint32_t kFormatVersion = 1;

// Not thread-safe. The first error sticks, and Finish returns it.
class FileWriter {
 public:
  explicit FileWriter(const File& file);

  // Requires host memory.
  v1::Array Add(const std::string& name, const Variable& variable);
  bool ok() const { return status_.ok(); }

  // Writes the manifest, and returns the size of the file.
  absl::StatusOr<uint64_t> Finish(const v1::Manifest& manifest);

 private:
  v1::Blob AddBlob(std::span<const std::byte> bytes);
  void Write(std::span<const std::byte> bytes);
  void Flush(std::span<const std::byte> bytes);

  const File& file_;
  absl::Status status_;
  std::string pending_;  // Gathers small writes.
  uint64_t size_ = 0;
  uint64_t flushed_ = 0;
  uint64_t writing_back_ = 0;
};

// Damage is DATA_LOSS, and its message does not name the file. Thread-safe.
class FileReader {
 public:
  enum class Checksums { kVerify, kIgnore };

  // Refuses a newer format with FAILED_PRECONDITION.
  static absl::StatusOr<FileReader> Open(const std::string& path,
                                         Checksums checksums = Checksums::kVerify);

  const v1::Manifest& manifest() const { return manifest_; }
  uint64_t size() const { return size_; }

  absl::StatusOr<Variable> Read(const v1::Array& array, const MemoryBudget& budget) const;
  absl::StatusOr<LoDTensor> ReadTensor(const v1::Array& array, const MemoryBudget& budget) const;

 private:
  FileReader(File file, uint64_t size, Checksums checksums)
      : file_(std::move(file)), size_(size), checksums_(checksums) {}

  absl::Status CheckHeader() const;
  absl::Status ReadManifest();
  absl::StatusOr<Buffer> ReadBlob(const v1::Blob& blob, const MemoryBudget& budget) const;

  File file_;
  uint64_t size_;
  Checksums checksums_;
  v1::Manifest manifest_;
};

}  // namespace sluice::checkpoint
