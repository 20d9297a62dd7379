#include "server/checkpoint/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <fstream>

#include "core/hash.h"
#include "core/log.h"
#include "core/status.h"

namespace sluice::checkpoint {
namespace {

constexpr char kPartialSuffix[] = ".partial";
constexpr char kDamagedSuffix[] = ".damaged";
constexpr int kRoundsToComplete = 8;

absl::StatusOr<uint64_t> ReadFolderId(const File& file) {
  uint64_t id = 0;
  RETURN_IF_ERROR(file.ReadAt(0, std::as_writable_bytes(std::span(&id, 1))));
  return id | 1;
}

// Returns the folder's id, which is `proposed` if it had none.
absl::StatusOr<uint64_t> SettleFolderId(const std::string& folder, uint64_t proposed) {
  const std::string path = folder + "/.folder-id";
  // A folder that is only restored from need not be writable.
  if (const absl::StatusOr<File> file = File::Open(path, O_RDONLY); file.ok()) {
    if (absl::StatusOr<uint64_t> id = ReadFolderId(*file); id.ok()) return id;
  }
  // The first to append wins.
  ASSIGN_OR_RETURN(const File file, File::Open(path, O_RDWR | O_CREAT | O_APPEND));
  flock(file.fd(), LOCK_EX);
  RETURN_IF_ERROR(file.Append(std::as_bytes(std::span(&proposed, 1))));
  RETURN_IF_ERROR(file.Sync());
  return ReadFolderId(file);
}

// The names in the folder that end with `suffix`, without it.
absl::StatusOr<std::vector<std::string>> NamesBefore(const std::string& folder,
                                                     std::string_view suffix) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator next(folder, error), end; !error && next != end;
       next.increment(error)) {
    const std::string name = next->path().filename();
    if (name.ends_with(suffix)) names.push_back(name.substr(0, name.size() - suffix.size()));
  }
  if (error) return FailedPrecondition("cannot list ", folder, ": ", error.message());
  return names;
}

// Returns false if `from` is gone.
bool LinkOrCopy(const std::string& from, const std::string& to) {
  if (link(from.c_str(), to.c_str()) == 0 || errno == EEXIST) return true;
  if (errno == ENOENT) return false;
  // Not every file system has hard links. Creating the copy fails if another server is making it.
  const absl::StatusOr<File> copy = File::Open(to + kPartialSuffix, O_WRONLY | O_CREAT | O_EXCL);
  if (!copy.ok()) return true;
  std::error_code error;
  const absl::Status status = copy->ReplaceAtomically(to, [&](const File& file) -> absl::Status {
    std::filesystem::copy_file(from, file.path(), std::filesystem::copy_options::overwrite_existing,
                               error);
    return error ? FailedPrecondition("cannot copy ", from, ": ", error.message())
                 : absl::OkStatus();
  });
  if (!status.ok()) LogWarning(std::string(status.message()));
  return error != std::errc::no_such_file_or_directory;
}

}  // namespace

absl::Status Folder::Prepare() {
  std::error_code error;
  std::filesystem::create_directories(path_, error);
  if (error) return FailedPrecondition("cannot create ", path_, ": ", error.message());
  ASSIGN_OR_RETURN(id_, SettleFolderId(path_, RandomId()));
  return absl::OkStatus();
}

absl::Status Folder::RenewId() const {
  ASSIGN_OR_RETURN(const uint64_t id, SettleFolderId(path_, id_));
  if (id == id_) return absl::OkStatus();
  return FailedPrecondition(path_, " is no longer the folder that this server started on, and ",
                            "another job uses it; put the first one back");
}

void Folder::RemovePartial(ServerIndex server) const {
  for (const std::string& name :
       NamesBefore(path_, kPartialSuffix).value_or(std::vector<std::string>())) {
    const std::optional<FileName> file_name = FileName::Parse(TermFence::WithoutTag(name));
    const bool own = file_name ? file_name->server.index % server.count == server.index
                               : name.starts_with(HiddenPrefix(server.index));
    if (own) unlink(Cat(path_, '/', name, kPartialSuffix).c_str());
  }
}

// Replace makes its file before it looks at the fence, so it either sees the note or loses the
// file.
absl::Status Folder::TakeOver(ServerIndex partition, uint64_t term) {
  RETURN_IF_ERROR(fence_.Raise(term));
  RemovePartial(partition);
  return absl::OkStatus();
}

absl::StatusOr<Catalog> Folder::Scan() const {
  ASSIGN_OR_RETURN(FileNames found, List(""));
  absl::Status reported_by_whoever_loads_the_file;
  return Catalog(found, lineages_.Read(path_, found, reported_by_whoever_loads_the_file));
}

std::optional<absl::Time> Folder::ModifiedAt(const FileName& file_name) const {
  struct stat info {};
  if (stat(PathOf(file_name).c_str(), &info) != 0) return std::nullopt;
  return absl::TimeFromTimespec(info.st_mtim);
}

bool Folder::IsSetAside(const FileName& file_name) const {
  return !ModifiedAt(file_name) && access((PathOf(file_name) + kDamagedSuffix).c_str(), F_OK) == 0;
}

std::string Folder::FindDamaged(ServerIndex server) const {
  for (const FileName& file_name : List(kDamagedSuffix).value_or(FileNames())) {
    if (file_name.synchronous || file_name.server.count != server.count ||
        file_name.server == server) {
      return PathOf(file_name) + kDamagedSuffix;
    }
  }
  return "";
}

absl::Status Folder::Commit(const FileName& file_name,
                            const std::function<absl::Status(const File&)>& write) const {
  return Replace(PathOf(file_name), write);
}

absl::Status Folder::Replace(const std::string& path,
                             const std::function<absl::Status(const File&)>& write) const {
  ASSIGN_OR_RETURN(const File partial,
                   File::Open(path + fence_.tag() + kPartialSuffix, O_WRONLY | O_CREAT | O_TRUNC));
  return partial.ReplaceAtomically(path, [&](const File& file) {
    const absl::Status is_primary = fence_.Check();
    return is_primary.ok() ? write(file) : is_primary;
  });
}

absl::Status Folder::SetAside(const FileName& file_name) const {
  const std::string path = PathOf(file_name);
  // Another server may have been quicker.
  const bool gone = rename(path.c_str(), (path + kDamagedSuffix).c_str()) == 0 || errno == ENOENT;
  return gone ? absl::OkStatus() : FileError("rename", path);
}

void Folder::Prune(int keep) const {
  const absl::StatusOr<FileNames> listed = List("");
  if (!listed.ok()) return LogWarning(std::string(listed.status().message()));
  absl::Status unread;
  const Catalog catalog(*listed, lineages_.Read(path_, *listed, unread));
  UnmarkIfComplete(catalog);
  // A file that cannot be read now may build on any other.
  if (!unread.ok()) return LogWarning(Cat("no old checkpoint is removed: ", unread.message()));
  for (const FileName& file_name : catalog.Obsolete(keep)) {
    if (unlink(PathOf(file_name).c_str()) == 0 || errno == ENOENT) continue;
    LogWarning(std::string(FileError("remove", PathOf(file_name)).message()));
  }
}

absl::Status Folder::MarkIncomplete() const {
  return File::Open(PathOfMark(), O_WRONLY | O_CREAT).status();
}

bool Folder::IsMarkedIncomplete() const { return access(PathOfMark().c_str(), F_OK) == 0; }

void Folder::UnmarkIfComplete(const Catalog& catalog) const {
  if (catalog.HasComplete()) unlink(PathOfMark().c_str());
}

std::string Folder::PathOfNote(Note note, ServerIndex server) const {
  return Cat(path_, '/', HiddenPrefix(server.index), note == Note::kFinal ? "final" : "ended");
}

absl::Status Folder::WriteNote(Note note, const FileName& file_name, uint64_t run) const {
  const std::string text = Cat(file_name.ToString(), ' ', run, '\n');
  return Replace(PathOfNote(note, file_name.server),
                 [&](const File& file) { return file.Append(text); });
}

void Folder::RemoveNote(Note note, ServerIndex server) const {
  unlink(PathOfNote(note, server).c_str());
}

std::optional<FileName> Folder::ReadNote(Note note, const FileName& like) const {
  std::string text;
  uint64_t run = 0;
  std::ifstream(PathOfNote(note, like.server)) >> text >> run;
  const std::optional<FileName> named = FileName::Parse(text);
  const bool fits = named && named->synchronous && like.synchronous && run == like.run &&
                    named->number == like.number && named->server == like.server;
  return fits ? named : std::nullopt;
}

void Folder::CompleteWithFinalFiles(const FileName& like) const {
  // A file vanishes when another server has given it a newer name, which the next round finds.
  for (int round = 0; round < kRoundsToComplete && !TryToComplete(like); ++round) {
  }
}

bool Folder::TryToComplete(const FileName& like) const {
  // The notes come first, so that the catalog has whatever they name.
  FileNames final_files;
  FileName each = like;
  for (each.server.index = 0; each.server.index < like.server.count; ++each.server.index) {
    if (const std::optional<FileName> noted = ReadNote(Note::kFinal, each))
      final_files.push_back(*noted);
  }
  const absl::StatusOr<Catalog> catalog = Scan();
  std::optional<FileName> wanted = catalog.ok() ? catalog->NewestOfStep(like) : std::nullopt;
  if (!wanted) return true;
  bool found_all = true;
  for (const FileName& noted : final_files) {
    wanted->server = noted.server;
    const std::optional<FileName> from =
        catalog->Has(noted) ? noted : catalog->NewestOfServer(*wanted);
    if (from && !catalog->Has(*wanted)) found_all &= LinkOrCopy(PathOf(*from), PathOf(*wanted));
  }
  return found_all;
}

absl::StatusOr<FileNames> Folder::List(std::string_view suffix) const {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesBefore(path_, suffix));
  FileNames found;
  for (const std::string& name : names) {
    if (const std::optional<FileName> file_name = FileName::Parse(name))
      found.push_back(*file_name);
  }
  return found;
}

}  // namespace sluice::checkpoint
