#pragma once

#include "absl/time/time.h"
#include "core/memory/memory_budget.h"
#include "server/checkpoint/folder.h"
#include "server/image.h"

namespace sluice::checkpoint {

struct Restored {
  // Empty, like the image, if there is no checkpoint.
  FileNames files;
  ServerImage image;
  // Of the files that were read.
  uint64_t bytes = 0;
  absl::Time written;
};

// What to do with a damaged file, besides naming it in the log.
enum class OnDamage { kSetAside, kLeave };

// Reads the share of `server`. Damage is DATA_LOSS, and sets the file aside.
absl::StatusOr<Restored> ReadCheckpoint(const Folder& folder, const FileNames& files,
                                        ServerIndex server, const MemoryBudget& budget);

// Refuses a folder whose newest checkpoint has a newer format.
absl::Status CheckFormat(const Folder& folder, const Catalog& catalog);

// As ReadCheckpoint, from the newest checkpoint that is not damaged. Fails if only damaged ones
// exist.
absl::StatusOr<Restored> ReadNewest(const Folder& folder, ServerIndex server,
                                    const MemoryBudget& budget,
                                    OnDamage on_damage = OnDamage::kSetAside);

}  // namespace sluice::checkpoint
