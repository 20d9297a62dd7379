#include "server/checkpoint/reading.h"

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"

namespace sluice::checkpoint {
namespace {

constexpr absl::Duration kFirstPauseForDisk = absl::Milliseconds(50);
constexpr absl::Duration kLastPauseForDisk = absl::Seconds(2);

FileName NameInChain(const FileName& file, const FileChain& chain, size_t depth) {
  if (depth == 0) return file;
  return FileName::Parse(chain[0].preamble().bases(depth - 1).name()).value_or(file);
}

absl::Status VerifyAll(const Folder& folder, const FileNames& files, FileName& culprit) {
  for (const FileName& file : files) {
    ASSIGN_OR_RETURN(const FileChain chain, OpenChain(folder, file, culprit));
    for (size_t depth = 0; depth < chain.size(); ++depth) {
      culprit = NameInChain(file, chain, depth);
      RETURN_IF_ERROR(chain[depth].Verify());
    }
  }
  return absl::OkStatus();
}

// After an error, `culprit` is the file that it concerns.
absl::StatusOr<Restored> ReadFilesOnce(const Folder& folder, const FileNames& files,
                                       ServerIndex server, const MemoryBudget& budget,
                                       const ImageLoader& load, FileName& culprit) {
  Restored restored{.files = files};
  FileNames needed = files;
  std::erase_if(needed, [&](const FileName& file) {
    return file.server.count == server.count && file.server != server;
  });
  if (needed.empty()) return restored;
  ASSIGN_OR_RETURN(const Catalog catalog, folder.Scan());
  ASSIGN_OR_RETURN(restored.job, catalog.JobOf(files));
  std::vector<FileChain> chains;
  for (const FileName& file : needed) {
    ASSIGN_OR_RETURN(FileChain chain, OpenChain(folder, file, culprit));
    for (const FileReader& reader : chain) restored.bytes += reader.size();
    chains.push_back(std::move(chain));
  }
  restored.written = folder.ModifiedAt(needed.back()).value_or(absl::Now());
  LoadSource source(chains, server, budget);
  absl::StatusOr<ServerImage> image = load(source);
  culprit = NameInChain(needed[source.last_used], chains[source.last_used], source.last_depth);
  RETURN_IF_ERROR(image.status());
  restored.image = *std::move(image);
  if (folder.ReadNote(Folder::Note::kEnded, needed[0])) {
    for (TrainerImage& trainer : restored.image.job.trainers) trainer.finished = true;
  }
  return restored;
}

// Each attempt opens the files anew, which a stale handle of a file server needs.
absl::StatusOr<Restored> ReadFiles(const Folder& folder, const FileNames& files, ServerIndex server,
                                   const MemoryBudget& budget, OnDamage on_damage,
                                   const ImageLoader& load, FileName& culprit) {
  const bool together = on_damage == OnDamage::kLeaveTogether && server.count > 1 &&
                        !files.empty() && files[0].synchronous;
  for (absl::Duration pause = kFirstPauseForDisk;; pause *= 2) {
    const absl::Status verified = together ? VerifyAll(folder, files, culprit) : absl::OkStatus();
    absl::StatusOr<Restored> restored =
        verified.ok() ? ReadFilesOnce(folder, files, server, budget, load, culprit) : verified;
    if (!absl::IsUnavailable(restored.status())) return restored;
    if (pause > kLastPauseForDisk) {
      return FailedPrecondition(restored.status().message(),
                                "; if the disk has lost that file for ",
                                "good, move it away, and the checkpoint before is used");
    }
    LogWarning(Cat(restored.status().message(), "; trying again"));
    absl::SleepFor(pause);
  }
}

absl::Status NameDamage(const Folder& folder, const FileName& file, const absl::Status& damage) {
  absl::Status named = Annotate(damage, "checkpoint ", folder.PathOf(file), " is damaged");
  LogWarning(std::string(named.message()));
  return named;
}

absl::Status NoGoodOneIsLeft(const Folder& folder, const absl::Status& damage) {
  return DataLoss(damage.message(), ", and no good one is left; to begin anew, empty ",
                  folder.path());
}

std::string DescribeOrphan(const Folder& folder, const Catalog::Orphan& orphan) {
  return Cat(folder.PathOf(orphan.file), " builds on ", folder.PathOf(orphan.lost_base),
             ", which is missing");
}

absl::Status HasLostFile(const Folder& folder, const Catalog& catalog, const FileName& missing) {
  std::string cause = Cat("it lacks ", folder.PathOf(missing));
  if (const std::vector<Catalog::Orphan> orphans = catalog.NewerOrphans(); !orphans.empty()) {
    cause = DescribeOrphan(folder, orphans[0]);
  } else if (!missing.synchronous) {
    cause = Cat("it lacks every file of server ", missing.server.index, ", such as ",
                folder.PathOf(missing));
  }
  return FailedPrecondition(folder.path(), " holds no complete checkpoint: ", cause,
                            ". Copy that in, or to go on without it, create the empty file ",
                            folder.PathOfMark());
}

}  // namespace

absl::StatusOr<FileChain> OpenChain(const Folder& folder, const FileName& file, FileName& culprit) {
  culprit = file;
  ASSIGN_OR_RETURN(FileReader newest, FileReader::Open(folder.PathOf(file)));
  if (newest.manifest().server_count() != file.server.count ||
      (file.synchronous && newest.manifest().step() != file.number)) {
    return DataLoss("its name does not fit its contents");
  }
  const v1::Preamble preamble = newest.preamble();
  FileChain chain;
  chain.push_back(std::move(newest));
  for (const v1::Preamble::Base& base : preamble.bases()) {
    const std::optional<FileName> name = FileName::Parse(base.name());
    culprit = name.value_or(file);
    if (!name) return DataLoss("the name of its base is malformed");
    ASSIGN_OR_RETURN(FileReader reader, FileReader::Open(folder.PathOf(*name)));
    if (reader.manifest_checksum() != base.manifest_checksum()) {
      return FailedPrecondition(folder.PathOf(file), " builds on another ", base.name(),
                                " than the one in the folder; keep one job's files in a folder");
    }
    chain.push_back(std::move(reader));
  }
  return chain;
}

void WarnOfIncomplete(const Folder& folder, const Catalog& catalog) {
  for (const Catalog::Orphan& orphan : catalog.NewerOrphans()) {
    LogWarning(Cat(DescribeOrphan(folder, orphan), ", so it is not used"));
  }
  for (const FileName& missing : catalog.MissingFromNewer()) {
    LogWarning(Cat("the checkpoint of step ", missing.number, " lacks ", folder.PathOf(missing),
                   catalog.HasComplete()
                       ? ", so an earlier one is used"
                       : ", and none is complete, so the job starts from nothing"));
  }
}

absl::StatusOr<Restored> ReadCheckpoint(const Folder& folder, const FileNames& files,
                                        ServerIndex server, const MemoryBudget& budget,
                                        OnDamage on_damage, const ImageLoader& load) {
  FileName culprit;
  absl::StatusOr<Restored> restored =
      ReadFiles(folder, files, server, budget, on_damage, load, culprit);
  if (!absl::IsDataLoss(restored.status())) return restored;
  absl::Status damage = NameDamage(folder, culprit, restored.status());
  if (on_damage != OnDamage::kSetAside) return damage;
  ASSIGN_OR_RETURN(const Catalog catalog, folder.Scan());
  if (!catalog.Without({culprit}).HasComplete()) return NoGoodOneIsLeft(folder, damage);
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
                                    const MemoryBudget& budget, OnDamage on_damage,
                                    const ImageLoader& load) {
  FileNames unusable;
  FileNames damaged;
  absl::Status damage;
  // A first save may be completed, or begun, between this and the scan.
  const bool was_marked = folder.IsMarkedIncomplete();
  std::optional<FileName> missing;
  while (true) {
    ASSIGN_OR_RETURN(const Catalog catalog, folder.Scan());
    ASSIGN_OR_RETURN(const FileNames files, catalog.Without(unusable).Newest(server));
    missing = catalog.MissingFromAll();
    if (files.empty()) break;
    FileName culprit;
    absl::StatusOr<Restored> restored =
        ReadFiles(folder, files, server, budget, on_damage, load, culprit);
    if (restored.ok() && on_damage == OnDamage::kSetAside) {
      for (const FileName& file : damaged) folder.SetAside(file).IgnoreError();
      folder.UnmarkIfComplete(catalog);
    }
    // Another server may have pruned the file, or set it aside, since the scan.
    if (!absl::IsNotFound(restored.status())) {
      if (!absl::IsDataLoss(restored.status())) return restored;
      damage = NameDamage(folder, culprit, restored.status());
      damaged.push_back(culprit);
    }
    unusable.push_back(culprit);
  }
  if (const std::string set_aside = folder.FindDamaged(server); damage.ok() && !set_aside.empty()) {
    damage = DataLoss("checkpoint ", set_aside, " is damaged");
  }
  if (!damage.ok()) return NoGoodOneIsLeft(folder, damage);
  if (!missing || was_marked || folder.IsMarkedIncomplete()) return Restored();
  if (!missing->synchronous) missing->server = server;
  ASSIGN_OR_RETURN(const Catalog now, folder.Scan());
  if (now.HasComplete()) return ReadNewest(folder, server, budget, on_damage, load);
  return HasLostFile(folder, now, *missing);
}

}  // namespace sluice::checkpoint
