#include "server/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "core/hash.h"
#include "core/log.h"
#include "core/status.h"

namespace sluice::checkpoint {
namespace {

constexpr char kPartialSuffix[] = ".partial";
constexpr char kDamagedSuffix[] = ".damaged";

absl::StatusOr<uint64_t> ReadFolderId(const File& file) {
  uint64_t id = 0;
  RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(&id, 1))));
  return id | 1;
}

}  // namespace

// A forked child shares the lock, so closing would not be enough.
Folder::Claim::~Claim() {
  if (lock_.fd() >= 0) flock(lock_.fd(), LOCK_UN);
}

absl::StatusOr<uint64_t> Folder::Prepare() const {
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (error) return FailedPrecondition("cannot create ", path_, ": ", error.message());
  const std::string path = path_ + "/.folder-id";
  // A folder that is only restored from need not be writable.
  if (const absl::StatusOr<File> file = File::Open(path, O_RDONLY); file.ok()) {
    if (absl::StatusOr<uint64_t> id = ReadFolderId(*file); id.ok()) return id;
  }
  // The first to append wins.
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDWR | O_CREAT | O_APPEND));
  flock(file.fd(), LOCK_EX);
  const uint64_t id = RandomId();
  RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(&id, 1))));
  RETURN_IF_ERROR(file.Sync());
  return ReadFolderId(file);
}

absl::StatusOr<Folder::Claim> Folder::ClaimSeat(ServerIndex seat) const {
  ASSIGN_OR_RETURN(File lock,
                   File::Open(Cat(path_, "/.server", seat.index, ".lock"), O_RDWR | O_CREAT));
  // Not every file system has locks, and that is no reason to refuse.
  if (flock(lock.fd(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return FailedPrecondition("another server saves to ", path_, " as number ", seat.index,
                              "; give each job its own --checkpoint-dir");
  }
  for (const PartName& part : List(kPartialSuffix).value_or(PartNames())) {
    if (part.seat.index % seat.count == seat.index) unlink((PathOf(part) + kPartialSuffix).c_str());
  }
  return Claim(std::move(lock));
}

absl::StatusOr<Catalog> Folder::Scan() const {
  ASSIGN_OR_RETURN(PartNames parts, List(""));
  return Catalog(std::move(parts));
}

std::string Folder::FindDamaged(ServerIndex seat) const {
  for (const PartName& part : List(kDamagedSuffix).value_or(PartNames())) {
    if (part.in_step || part.seat.count != seat.count || part.seat == seat) {
      return PathOf(part) + kDamagedSuffix;
    }
  }
  return "";
}

absl::Status Folder::Commit(const PartName& part,
                            const std::function<absl::Status(const File&)>& write) const {
  const std::string path = PathOf(part);
  ASSIGN_OR_RETURN(const File partial,
                   File::Open(path + kPartialSuffix, O_WRONLY | O_CREAT | O_TRUNC));
  return partial.ReplaceAtomically(path, write);
}

absl::Status Folder::SetAside(const PartName& part) const {
  const std::string path = PathOf(part);
  // Another server may have been quicker.
  const bool gone = rename(path.c_str(), (path + kDamagedSuffix).c_str()) == 0 || errno == ENOENT;
  return gone ? absl::OkStatus() : FileError("rename", path);
}

void Folder::Prune(int keep) const {
  const absl::StatusOr<Catalog> catalog = Scan();
  if (!catalog.ok()) return LogWarning(std::string(catalog.status().message()));
  for (const PartName& part : catalog->Obsolete(keep)) {
    if (unlink(PathOf(part).c_str()) == 0 || errno == ENOENT) continue;
    LogWarning(std::string(FileError("remove", PathOf(part)).message()));
  }
}

absl::StatusOr<PartNames> Folder::List(std::string_view suffix) const {
  PartNames parts;
  std::error_code error;
  for (std::filesystem::directory_iterator next(path_, error), end; !error && next != end;
       next.increment(error)) {
    std::string name = next->path().filename();
    if (!name.ends_with(suffix)) continue;
    name.resize(name.size() - suffix.size());
    if (const std::optional<PartName> part = PartName::Parse(name)) parts.push_back(*part);
  }
  if (error) return FailedPrecondition("cannot list ", path_, ": ", error.message());
  return parts;
}

}  // namespace sluice::checkpoint
