#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "core/descriptor.h"

namespace sluice::checkpoint {

// An open file or folder. Errors name it.
class File {
 public:
  // `flags` are those of open(2).
  static absl::StatusOr<File> Open(std::string path, int flags);

  int fd() const { return descriptor_.get(); }
  const std::string& path() const { return path_; }

  absl::StatusOr<uint64_t> Size() const;
  // DATA_LOSS if the file ends too soon, or the disk cannot read it.
  absl::Status ReadAt(uint64_t offset, std::span<std::byte> out) const;
  absl::Status Append(std::span<const std::byte> bytes) const;
  absl::Status Sync() const;

 private:
  File(int fd, std::string path) : descriptor_(fd), path_(std::move(path)) {}

  Descriptor descriptor_;
  std::string path_;
};

// "cannot ACTION PATH: REASON", from errno.
absl::Status FileError(const char* action, const std::string& path);

}  // namespace sluice::checkpoint
