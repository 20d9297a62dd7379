#pragma once

#include "absl/time/time.h"
#include "core/memory/memory_budget.h"
#include "server/checkpoint/folder.h"
#include "server/image.h"

namespace sluice::checkpoint {

struct Restored {
  // Empty, like the image, if there is no checkpoint.
  PartNames parts;
  ServerImage image;
  // Of the files that were read.
  uint64_t bytes = 0;
  absl::Time written;
};

// What to do with a damaged part, besides naming it in the log.
enum class OnDamage { kSetAside, kLeave };

// Reads the share of `seat`. Damage is DATA_LOSS, and sets the part aside.
absl::StatusOr<Restored> Restore(const Folder& folder, const PartNames& parts, ServerIndex seat,
                                 const MemoryBudget& budget);

// Refuses a folder whose newest checkpoint has a newer format.
absl::Status CheckFormat(const Folder& folder, const Catalog& catalog);

// As Restore, from the newest checkpoint that is not damaged. Fails if only damaged ones exist.
absl::StatusOr<Restored> RestoreNewest(const Folder& folder, ServerIndex seat,
                                       const MemoryBudget& budget,
                                       OnDamage on_damage = OnDamage::kSetAside);

}  // namespace sluice::checkpoint
