#include "server/checkpoint/file.h"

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

absl::StatusOr<File> File::Open(std::string path, int flags) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (fd < 0) return FileError("open", path);
  return File(fd, std::move(path));
}

absl::StatusOr<uint64_t> File::Size() const {
  struct stat info {};
  if (fstat(fd(), &info) != 0) return FileError("examine", path_);
  return info.st_size;
}

absl::Status File::ReadAt(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t got = pread(fd(), out.data(), out.size(), static_cast<off_t>(offset));
    if (got == 0) return DataLoss("it is cut short");
    if (got < 0 && errno == EINTR) continue;
    if (got < 0)
      return errno == EIO ? DataLoss("the disk cannot read it") : FileError("read", path_);
    out = out.subspan(got);
    offset += got;
  }
  return absl::OkStatus();
}

absl::Status File::Append(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t wrote = write(fd(), bytes.data(), bytes.size());
    if (wrote < 0 && errno != EINTR) return FileError("write", path_);
    if (wrote > 0) bytes = bytes.subspan(wrote);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  // Some file systems cannot sync a folder.
  return fsync(fd()) == 0 || errno == EINVAL ? absl::OkStatus() : FileError("sync", path_);
}

}  // namespace sluice::checkpoint
