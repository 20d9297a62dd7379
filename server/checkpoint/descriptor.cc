#include "server/checkpoint/descriptor.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/status.h"

namespace sluice::checkpoint {

absl::Status FileError(const char* action, const std::string& path) {
  const int error = errno;
  const std::string text =
      Cat("cannot ", action, " ", path, ": ", std::generic_category().message(error));
  if (error == ENOENT) return NotFound(text);
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) return ResourceExhausted(text);
  return FailedPrecondition(text);
}

absl::StatusOr<Descriptor> Descriptor::Open(std::string path, int flags) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (fd < 0) return FileError("open", path);
  return Descriptor(fd, std::move(path));
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : fd_(std::exchange(other.fd_, -1)), path_(std::move(other.path_)) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(fd_, other.fd_);
  path_.swap(other.path_);
  return *this;
}

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<uint64_t> Descriptor::Size() const {
  struct stat info {};
  if (fstat(fd_, &info) != 0) return FileError("examine", path_);
  return info.st_size;
}

absl::Status Descriptor::ReadAt(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t got = pread(fd_, out.data(), out.size(), static_cast<off_t>(offset));
    if (got == 0) return DataLoss("it is cut short");
    if (got < 0 && errno == EINTR) continue;
    if (got < 0)
      return errno == EIO ? DataLoss("the disk cannot read it") : FileError("read", path_);
    out = out.subspan(got);
    offset += got;
  }
  return absl::OkStatus();
}

absl::Status Descriptor::Append(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t wrote = write(fd_, bytes.data(), bytes.size());
    if (wrote < 0 && errno != EINTR) return FileError("write", path_);
    if (wrote > 0) bytes = bytes.subspan(wrote);
  }
  return absl::OkStatus();
}

absl::Status Descriptor::Sync() const {
  // Some file systems cannot sync a folder.
  return fsync(fd_) == 0 || errno == EINVAL ? absl::OkStatus() : FileError("sync", path_);
}

}  // namespace sluice::checkpoint
