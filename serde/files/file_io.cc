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

absl::Status WritePieces(const File& file, const std::vector<Buffer>& pieces) {
  for (const Buffer& piece : pieces) RETURN_IF_ERROR(file.Append({piece.data(), piece.size()}));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Buffer> MapFile(const std::string& path) {
  ASSIGN_OR_RETURN(const File file, OpenPath(path, O_RDONLY));
  struct stat info {};
  if (fstat(file.fd(), &info) != 0) return FileErrorWithoutPath("open it");
  const auto size = static_cast<size_t>(info.st_size);
  if (!S_ISREG(info.st_mode) || size == 0) return ReadToEnd(file);
  void* data = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.fd(), 0);
  if (data == MAP_FAILED) return FileErrorWithoutPath("map it");
  return Buffer(data, size, Place::Host(),
                std::shared_ptr<void>(data, [size](void* mapped) { munmap(mapped, size); }));
}

absl::Status ReplaceFile(const std::string& path, const std::vector<Buffer>& pieces) {
  struct stat old {};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) {
    ASSIGN_OR_RETURN(const File pipe_or_device, OpenPath(path, O_WRONLY));
    return WritePieces(pipe_or_device, pieces);
  }
  std::error_code error;
  const std::filesystem::path target =
      std::filesystem::weakly_canonical(std::filesystem::absolute(path, error), error);
  if (error) return FailedPrecondition("cannot find its folder: ", error.message());
  ASSIGN_OR_RETURN(const File scratch,
                   OpenPath(target.parent_path() / Cat(".sluice-", std::hex, RandomId(), ".tmp"),
                            O_WRONLY | O_CREAT | O_EXCL));
  // The new file keeps the old one's mode. Some file systems have no modes, so this may fail.
  if (exists) fchmod(scratch.fd(), old.st_mode & 0777);
  return scratch.ReplaceAtomically(target,
                                   [&](const File& file) { return WritePieces(file, pieces); });
}

}  // namespace sluice::files
