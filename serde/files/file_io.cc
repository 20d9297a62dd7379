#include "serde/files/file_io.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "core/descriptor.h"
#include "core/hash.h"
#include "core/status.h"
#include "serde/files/formats.h"

namespace sluice::files {
namespace {

Descriptor OpenPath(const std::string& path, int flags) {
  return Descriptor(open(path.c_str(), flags | O_CLOEXEC, 0666));
}

absl::Status LastError(const char* action) {
  const int error = errno;
  const std::string message = Cat("cannot ", action, ": ", std::generic_category().message(error));
  if (error == ENOENT) return NotFound(message);
  if (error == EACCES || error == EPERM) return PermissionDenied(message);
  if (error == ENOSPC || error == EDQUOT || error == EFBIG) return ResourceExhausted(message);
  return FailedPrecondition(message);
}

absl::StatusOr<Buffer> ReadToEnd(int fd) {
  std::string bytes;
  std::array<char, 64 * kKiB> block;
  for (ssize_t got = 0; (got = read(fd, block.data(), block.size())) != 0;) {
    if (got < 0 && errno != EINTR) return LastError("read it");
    if (got > 0) bytes.append(block.data(), got);
  }
  return PieceOf(std::move(bytes));
}

absl::Status WritePieces(int fd, const std::vector<Buffer>& pieces) {
  for (const Buffer& piece : pieces) {
    for (size_t done = 0; done < piece.size();) {
      const ssize_t wrote = write(fd, piece.data() + done, piece.size() - done);
      if (wrote < 0 && errno != EINTR) return LastError("write it");
      if (wrote > 0) done += wrote;
    }
  }
  return absl::OkStatus();
}

// `old` describes the file that is replaced, if there is one.
absl::Status WriteAndRename(const std::string& scratch, const std::string& target,
                            const struct stat* old, const std::vector<Buffer>& pieces) {
  const Descriptor file = OpenPath(scratch, O_WRONLY | O_CREAT | O_EXCL);
  if (file.get() < 0) return LastError("create it");
  // Some file systems have no modes, and that is no reason to fail.
  if (old != nullptr) fchmod(file.get(), old->st_mode & 0777);
  RETURN_IF_ERROR(WritePieces(file.get(), pieces));
  if (fsync(file.get()) != 0) return LastError("sync it");
  if (rename(scratch.c_str(), target.c_str()) != 0) return LastError("replace it");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Buffer> MapFile(const std::string& path) {
  const Descriptor file = OpenPath(path, O_RDONLY);
  struct stat info {};
  if (file.get() < 0 || fstat(file.get(), &info) != 0) return LastError("open it");
  const auto size = static_cast<size_t>(info.st_size);
  if (!S_ISREG(info.st_mode) || size == 0) return ReadToEnd(file.get());
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) return LastError("map it");
  return Buffer(data, size, Place::Host(),
                std::shared_ptr<void>(data, [size](void* mapped) { munmap(mapped, size); }));
}

absl::Status ReplaceFile(const std::string& path, const std::vector<Buffer>& pieces) {
  struct stat old {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    const Descriptor file = OpenPath(path, O_WRONLY);
    return file.get() < 0 ? LastError("open it") : WritePieces(file.get(), pieces);
  }
  std::error_code error;
  const std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error) return FailedPrecondition("cannot find its folder: ", error.message());
  const std::string scratch = target.parent_path() / Cat(".sluice-", std::hex, RandomId(), ".tmp");
  if (absl::Status status = WriteAndRename(scratch, target, exists ? &old : nullptr, pieces);
      !status.ok()) {
    unlink(scratch.c_str());
    return status;
  }
  const Descriptor folder = OpenPath(target.parent_path(), O_RDONLY | O_DIRECTORY);
  if (folder.get() >= 0 && fsync(folder.get()) != 0 && errno != EINVAL) {
    return LastError("sync its folder");
  }
  return absl::OkStatus();
}

}  // namespace sluice::files
