#include "server/checkpoint/reading.h"

#include <sys/stat.h>

#include "core/log.h"
#include "core/status.h"
#include "server/checkpoint/loader.h"

namespace sluice::checkpoint {
namespace {

absl::Time ModifiedAt(const std::string& path) {
  struct stat info {};
  return stat(path.c_str(), &info) == 0 ? absl::TimeFromTimespec(info.st_mtim) : absl::Now();
}

// After an error, `culprit` is the file that it concerns.
absl::StatusOr<Restored> ReadFiles(const Folder& folder, const FileNames& files, ServerIndex server,
                                   const MemoryBudget& budget, FileName& culprit) {
  Restored restored{.files = files};
  FileNames needed = files;
  std::erase_if(needed, [&](const FileName& file) {
    return file.server.count == server.count && file.server != server;
  });
  if (needed.empty()) return restored;
  std::vector<FileReader> readers;
  for (const FileName& file : needed) {
    culprit = file;
    ASSIGN_OR_RETURN(FileReader reader, FileReader::Open(folder.PathOf(file)));
    const v1::Manifest& manifest = reader.manifest();
    if (manifest.server_count() != file.server.count ||
        (file.synchronous && manifest.step() != file.number)) {
      return DataLoss("its name does not fit its contents");
    }
    restored.bytes += reader.size();
    readers.push_back(std::move(reader));
  }
  restored.written = ModifiedAt(folder.PathOf(culprit));
  LoadSource source(readers, server, budget);
  absl::StatusOr<ServerImage> image = LoadImage(source);
  culprit = needed[source.last_used];
  RETURN_IF_ERROR(image.status());
  restored.image = *std::move(image);
  return restored;
}

absl::Status NameDamage(const Folder& folder, const FileName& file, const absl::Status& damage) {
  absl::Status named = Annotate(damage, "checkpoint ", folder.PathOf(file), " is damaged");
  LogWarning(std::string(named.message()));
  return named;
}

void WarnOfIncomplete(const Folder& folder, const Catalog& catalog, bool none_is_complete) {
  for (const FileName& missing : catalog.MissingFromNewer()) {
    LogWarning(Cat("the checkpoint of step ", missing.number, " lacks ", folder.PathOf(missing),
                   none_is_complete ? ", and none is complete, so the job starts from nothing"
                                    : ", so an earlier one is used"));
  }
}

}  // namespace

absl::StatusOr<Restored> ReadCheckpoint(const Folder& folder, const FileNames& files,
                                        ServerIndex server, const MemoryBudget& budget) {
  FileName culprit;
  absl::StatusOr<Restored> restored = ReadFiles(folder, files, server, budget, culprit);
  if (!absl::IsDataLoss(restored.status())) return restored;
  const absl::Status damage = NameDamage(folder, culprit, restored.status());
  RETURN_IF_ERROR(folder.SetAside(culprit));
  return damage;
}

absl::Status CheckFormat(const Folder& folder, const Catalog& catalog) {
  ASSIGN_OR_RETURN(const FileNames files, catalog.Newest({0, catalog.NewestServerCount()}));
  if (files.empty()) return absl::OkStatus();
  const absl::Status status = FileReader::Open(folder.PathOf(files[0])).status();
  return absl::IsFailedPrecondition(status) ? status : absl::OkStatus();
}

absl::StatusOr<Restored> ReadNewest(const Folder& folder, ServerIndex server,
                                    const MemoryBudget& budget, OnDamage on_damage) {
  FileNames unusable;
  absl::Status damage;
  while (true) {
    ASSIGN_OR_RETURN(const Catalog catalog, folder.Scan());
    ASSIGN_OR_RETURN(const FileNames files, catalog.Without(unusable).Newest(server));
    if (unusable.empty()) WarnOfIncomplete(folder, catalog, files.empty());
    if (files.empty()) break;
    FileName culprit;
    absl::StatusOr<Restored> restored = ReadFiles(folder, files, server, budget, culprit);
    // Another server may have pruned the file, or set it aside, since the scan.
    if (!absl::IsNotFound(restored.status())) {
      if (!absl::IsDataLoss(restored.status())) return restored;
      damage = NameDamage(folder, culprit, restored.status());
      if (on_damage == OnDamage::kSetAside) folder.SetAside(culprit).IgnoreError();
    }
    unusable.push_back(culprit);
  }
  if (const std::string set_aside = folder.FindDamaged(server); damage.ok() && !set_aside.empty()) {
    damage = DataLoss("checkpoint ", set_aside, " is damaged");
  }
  if (damage.ok()) return Restored();
  return DataLoss(damage.message(), ", and no good one is left; to begin anew, empty ",
                  folder.path());
}

}  // namespace sluice::checkpoint
