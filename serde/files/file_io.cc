#include "serde/files/file_io.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <system_error>

#include "core/file.h"
#include "core/hash.h"
#include "core/log.h"
#include "core/status.h"
#include "serde/files/formats.h"

namespace sluice::files {
namespace {

// Errors leave the path out, because callers put the one that the user gave before the message.
absl::StatusOr<File> OpenPath(const std::string& path, int flags) {
  return File::Open(path, flags, File::ErrorStyle::kWithoutPath);
}

absl::StatusOr<Buffer> ReadToEnd(const File& file) {
  std::string bytes;
  std::array<char, 64 * kKiB> block;
  for (ssize_t got = 0; (got = read(file.fd(), block.data(), block.size())) != 0;) {
    if (got < 0 && errno != EINTR) return FileErrorWithoutPath("read it");
    if (got > 0) bytes.append(block.data(), got);
  }
  return PieceOf(std::move(bytes));
}

bool IsPipeOrDevice(const std::string& path) {
  struct stat info {};
  return stat(path.c_str(), &info) == 0 && !S_ISREG(info.st_mode);
}

absl::StatusOr<std::filesystem::path> FollowLinks(const std::string& path) {
  std::error_code error;
  std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error) return FailedPrecondition("cannot find its folder: ", error.message());
  return target;
}

std::string NewTemporaryPath(const std::filesystem::path& folder) {
  return folder / Cat(".sluice-", std::hex, RandomId(), ".tmp");
}

absl::StatusOr<File> OpenUnnamedIn(const std::filesystem::path& folder) {
  absl::StatusOr<File> file = File::Open(NewTemporaryPath(folder), O_RDWR | O_CREAT | O_EXCL);
  if (file.ok()) unlink(file->path().c_str());
  return file;
}

absl::StatusOr<File> OpenInMemory() {
  const Descriptor memory(memfd_create("sluice-scratch", MFD_CLOEXEC));
  if (memory.get() < 0) return FileErrorWithoutPath("create a file in memory");
  return File::Open(Cat("/proc/self/fd/", memory.get()), O_RDWR);
}

}  // namespace

absl::StatusOr<Buffer> MapFile(const std::string& path, bool* mapped) {
  ASSIGN_OR_RETURN(const File file, OpenPath(path, O_RDONLY));
  struct stat info {};
  if (fstat(file.fd(), &info) != 0) return FileErrorWithoutPath("open it");
  const auto size = static_cast<size_t>(info.st_size);
  if (!S_ISREG(info.st_mode) || size == 0) return ReadToEnd(file);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.fd(), 0);
  if (data == MAP_FAILED) return FileErrorWithoutPath("map it");
  if (mapped != nullptr) *mapped = true;
  return Buffer(data, size, Place::Host(),
                std::shared_ptr<void>(data, [size](void* start) { munmap(start, size); }));
}

absl::Status ReplaceFile(const std::string& path, const std::vector<Buffer>& pieces) {
  return ReplaceFileWith(path, [&](const File& file) {
    for (const Buffer& piece : pieces) RETURN_IF_ERROR(file.Append({piece.data(), piece.size()}));
    return absl::OkStatus();
  });
}

absl::Status ReplaceFileWith(const std::string& path,
                             const std::function<absl::Status(const File&)>& write) {
  if (IsPipeOrDevice(path)) {
    ASSIGN_OR_RETURN(const File pipe_or_device, OpenPath(path, O_WRONLY));
    return write(pipe_or_device);
  }
  ASSIGN_OR_RETURN(const std::filesystem::path target, FollowLinks(path));
  ASSIGN_OR_RETURN(const File replacement,
                   OpenPath(NewTemporaryPath(target.parent_path()), O_WRONLY | O_CREAT | O_EXCL));
  // The new file keeps the old one's mode. Some file systems have no modes, so this may fail.
  struct stat old {};
  if (stat(path.c_str(), &old) == 0) fchmod(replacement.fd(), old.st_mode & 0777);
  return replacement.ReplaceAtomically(target, write);
}

absl::StatusOr<File> OpenScratchFile(const std::string& output) {
  if (!output.empty() && !IsPipeOrDevice(output)) {
    ASSIGN_OR_RETURN(const std::filesystem::path target, FollowLinks(output));
    return OpenUnnamedIn(target.parent_path());
  }
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::temp_directory_path(error);
  absl::StatusOr<File> file =
      error ? NotFound("there is no temporary folder: ", error.message()) : OpenUnnamedIn(folder);
  if (file.ok()) return file;
  // A container may have no folder that can be written.
  LogWarning(
      Cat(file.status().message(), "; using memory instead, which a writable $TMPDIR would avoid"));
  return OpenInMemory();
}

}  // namespace sluice::files
