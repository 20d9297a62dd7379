#include "core/file.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>
#include <utility>

#include "core/status.h"
#include "sluice/buffer.h"

namespace sluice {
namespace {

absl::StatusCode CodeOfErrno(int error) {
  if (error == ENOENT) return absl::StatusCode::kNotFound;
  if (error == EIO || error == ESTALE) return absl::StatusCode::kUnavailable;
  const bool full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  return full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kFailedPrecondition;
}

// Describes errno with `action` and `path`, or with `action_without_path`, as `style` asks.
absl::Status StyledError(File::ErrorStyle style, const char* action, const std::string& path,
                         const char* action_without_path) {
  return style == File::ErrorStyle::kWithPath ? FileError(action, path)
                                              : FileErrorWithoutPath(action_without_path);
}

// Some file systems cannot sync a folder, and say so with EINVAL.
bool SyncIfSupported(int fd) { return fsync(fd) == 0 || errno == EINVAL; }

absl::Status SyncFolderOf(const std::string& path, File::ErrorStyle style) {
  std::string folder = std::filesystem::path(path).parent_path();
  if (folder.empty()) folder = ".";
  const Descriptor opened(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (opened.get() < 0) {
    // A folder that may be written but not read cannot be synced, and that is no reason to fail.
    if (errno == EACCES) return absl::OkStatus();
    return StyledError(style, "open", folder, "sync its folder");
  }
  if (SyncIfSupported(opened.get())) return absl::OkStatus();
  return StyledError(style, "sync", folder, "sync its folder");
}

}  // namespace

absl::Status FileError(const char* action, const std::string& path) {
  const int error = errno;
  return {CodeOfErrno(error),
          Cat("cannot ", action, " ", path, ": ", std::generic_category().message(error))};
}

absl::Status FileErrorWithoutPath(const char* action) {
  const int error = errno;
  const bool denied = error == EACCES || error == EPERM;
  return {denied ? absl::StatusCode::kPermissionDenied : CodeOfErrno(error),
          Cat("cannot ", action, ": ", std::generic_category().message(error))};
}

absl::StatusOr<File> File::Open(std::string path, int flags, ErrorStyle style) {
  const int fd = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (fd >= 0) return File(fd, std::move(path), style);
  return StyledError(style, "open", path, (flags & O_CREAT) != 0 ? "create it" : "open it");
}

absl::StatusOr<uint64_t> File::Size() const {
  struct stat info {};
  if (fstat(fd(), &info) != 0) return StyledError(style_, "examine", path_, "examine it");
  return info.st_size;
}

absl::Status File::ReadAt(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t got = pread(fd(), out.data(), out.size(), static_cast<off_t>(offset));
    if (got == 0) return DataLoss("it is cut short");
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) return StyledError(style_, "read", path_, "read it");
    out = out.subspan(got);
    offset += got;
  }
  return absl::OkStatus();
}

absl::Status File::Append(std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t wrote = write(fd(), bytes.data(), bytes.size());
    if (wrote < 0 && errno != EINTR) return StyledError(style_, "write", path_, "write it");
    if (wrote > 0) bytes = bytes.subspan(wrote);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return SyncIfSupported(fd()) ? absl::OkStatus() : StyledError(style_, "sync", path_, "sync it");
}

absl::Status File::ReplaceAtomically(const std::string& target,
                                     const std::function<absl::Status(const File&)>& write) const {
  absl::Status status = write(*this);
  if (status.ok()) status = Sync();
  if (status.ok() && rename(path_.c_str(), target.c_str()) != 0) {
    status = StyledError(style_, "rename", path_, "replace it");
  }
  if (status.ok()) return SyncFolderOf(target, style_);
  unlink(path_.c_str());
  return status;
}

BufferedWriter::BufferedWriter(const File& file)
    : sink_([&file, begin = off_t{0}, end = off_t{0}](std::span<const std::byte> bytes) mutable {
        constexpr off_t kWriteBackBytes = 16 * kMiB;
        RETURN_IF_ERROR(file.Append(bytes));
        end += std::ssize(bytes);
        if (end - begin < kWriteBackBytes) return absl::OkStatus();
        // Only a hint: the disk works while the rest is produced, and the last sync reports any
        // error.
        sync_file_range(file.fd(), begin, end - begin, SYNC_FILE_RANGE_WRITE);
        begin = end;
        return absl::OkStatus();
      }) {}

absl::Status BufferedWriter::Append(std::span<const std::byte> bytes) {
  constexpr size_t kLargePiece = 64 * kKiB;
  if (bytes.size() >= kLargePiece) {
    RETURN_IF_ERROR(Flush());
    return Write(bytes);
  }
  pending_.insert(pending_.end(), bytes.begin(), bytes.end());
  return pending_.size() >= kMiB ? Flush() : absl::OkStatus();
}

absl::Status BufferedWriter::Flush() {
  absl::Status status = Write(pending_);
  pending_.clear();
  return status;
}

absl::Status BufferedWriter::Write(std::span<const std::byte> bytes) {
  RETURN_IF_ERROR(sink_(bytes));
  written_ += bytes.size();
  return absl::OkStatus();
}

void RaiseLimitOnFiles() {
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
}

}  // namespace sluice
