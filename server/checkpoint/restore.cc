#include "server/checkpoint/restore.h"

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

// After an error, `culprit` is the part that it concerns.
absl::StatusOr<Restored> ReadParts(const Folder& folder, const PartNames& parts, ServerIndex seat,
                                   const MemoryBudget& budget, PartName& culprit) {
  Restored restored{.parts = parts};
  PartNames needed = parts;
  std::erase_if(needed, [&](const PartName& part) {
    return part.seat.count == seat.count && part.seat != seat;
  });
  if (needed.empty()) return restored;
  std::vector<PartReader> readers;
  for (const PartName& part : needed) {
    culprit = part;
    ASSIGN_OR_RETURN(PartReader reader, PartReader::Open(folder.PathOf(part)));
    const v1::Manifest& manifest = reader.manifest();
    if (manifest.server_count() != part.seat.count ||
        (part.in_step && manifest.step() != part.number)) {
      return DataLoss("its name does not fit its contents");
    }
    restored.bytes += reader.size();
    readers.push_back(std::move(reader));
  }
  restored.written = ModifiedAt(folder.PathOf(culprit));
  Loader loader(readers, seat, budget);
  absl::StatusOr<ServerImage> image = loader.Load();
  culprit = needed[std::min(loader.culprit(), needed.size() - 1)];
  RETURN_IF_ERROR(image.status());
  restored.image = *std::move(image);
  return restored;
}

absl::Status NameDamage(const Folder& folder, const PartName& part, const absl::Status& damage) {
  absl::Status named = Annotate(damage, "checkpoint ", folder.PathOf(part), " is damaged");
  LogWarning(std::string(named.message()));
  return named;
}

void WarnOfIncomplete(const Folder& folder, const Catalog& catalog, bool none_is_complete) {
  for (const PartName& missing : catalog.MissingFromNewer()) {
    LogWarning(Cat("the checkpoint of step ", missing.number, " lacks ", folder.PathOf(missing),
                   none_is_complete ? ", and none is complete, so the job starts from nothing"
                                    : ", so an earlier one is used"));
  }
}

}  // namespace

absl::StatusOr<Restored> Restore(const Folder& folder, const PartNames& parts, ServerIndex seat,
                                 const MemoryBudget& budget) {
  PartName culprit;
  absl::StatusOr<Restored> restored = ReadParts(folder, parts, seat, budget, culprit);
  if (!absl::IsDataLoss(restored.status())) return restored;
  const absl::Status damage = NameDamage(folder, culprit, restored.status());
  RETURN_IF_ERROR(folder.SetAside(culprit));
  return damage;
}

absl::Status CheckFormat(const Folder& folder, const Catalog& catalog) {
  ASSIGN_OR_RETURN(const PartNames parts, catalog.Newest({0, catalog.NewestServerCount()}));
  if (parts.empty()) return absl::OkStatus();
  const absl::Status status = PartReader::Open(folder.PathOf(parts[0])).status();
  return absl::IsFailedPrecondition(status) ? status : absl::OkStatus();
}

absl::StatusOr<Restored> RestoreNewest(const Folder& folder, ServerIndex seat,
                                       const MemoryBudget& budget, OnDamage on_damage) {
  PartNames unusable;
  absl::Status damage;
  while (true) {
    ASSIGN_OR_RETURN(const Catalog catalog, folder.Scan());
    ASSIGN_OR_RETURN(const PartNames parts, catalog.Without(unusable).Newest(seat));
    if (unusable.empty()) WarnOfIncomplete(folder, catalog, parts.empty());
    if (parts.empty()) break;
    PartName culprit;
    absl::StatusOr<Restored> restored = ReadParts(folder, parts, seat, budget, culprit);
    // Another server may have pruned the part, or set it aside, since the scan.
    if (!absl::IsNotFound(restored.status())) {
      if (!absl::IsDataLoss(restored.status())) return restored;
      damage = NameDamage(folder, culprit, restored.status());
      if (on_damage == OnDamage::kSetAside) folder.SetAside(culprit).IgnoreError();
    }
    unusable.push_back(culprit);
  }
  if (const std::string set_aside = folder.FindDamaged(seat); damage.ok() && !set_aside.empty()) {
    damage = DataLoss("checkpoint ", set_aside, " is damaged");
  }
  if (damage.ok()) return Restored();
  return DataLoss(damage.message(), ", and no good one is left; to begin anew, empty ",
                  folder.path());
}

}  // namespace sluice::checkpoint
