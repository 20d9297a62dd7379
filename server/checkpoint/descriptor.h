#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"

namespace sluice::checkpoint {

// An open file or folder. Errors name it.
class Descriptor {
 public:
  // `flags` are those of open(2).
  static absl::StatusOr<Descriptor> Open(std::string path, int flags);

  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  int fd() const { return fd_; }
  const std::string& path() const { return path_; }

  absl::StatusOr<uint64_t> Size() const;
  // DATA_LOSS if the file ends too soon, or the disk cannot read it.
  absl::Status ReadAt(uint64_t offset, std::span<std::byte> out) const;
  absl::Status Append(std::span<const std::byte> bytes) const;
  absl::Status Sync() const;

 private:
  Descriptor(int fd, std::string path) : fd_(fd), path_(std::move(path)) {}

  int fd_;
  std::string path_;
};

// "cannot ACTION PATH: REASON", from errno.
absl::Status FileError(const char* action, const std::string& path);

}  // namespace sluice::checkpoint
