#pragma once

#include <functional>

#include "absl/time/time.h"
#include "core/memory/memory_budget.h"
#include "server/checkpoint/folder.h"
#include "server/checkpoint/loader.h"
#include "server/image.h"

namespace sluice::checkpoint {

struct Restored {
  // Empty, like the image, if there is no checkpoint.
  FileNames files;
  ServerImage image;
  // Of the files that were read.
  uint64_t bytes = 0;
  absl::Time written;
  // As Catalog::JobOf.
  uint64_t job = 0;
};

// What to do with a damaged file, besides naming it in the log. One is never set aside unless
// another checkpoint is there to be used instead.
enum class OnDamage {
  kSetAside,
  kLeave,
  // As kLeave, and damage to the other servers' shares counts too, so that all make the same
  // choice.
  kLeaveTogether,
};

// Builds an image from a checkpoint's open files, and reports errors as LoadImage does. It is
// called anew for each attempt.
using ImageLoader = std::function<absl::StatusOr<ServerImage>(LoadSource&)>;

// Opens a file and its bases. After an error, `culprit` is the file that it concerns.
absl::StatusOr<FileChain> OpenChain(const Folder& folder, const FileName& file, FileName& culprit);

// Reads the share of `server`. Damage is DATA_LOSS. An error of the disk is tried again for a few
// seconds, and condemns nothing.
absl::StatusOr<Restored> ReadCheckpoint(const Folder& folder, const FileNames& files,
                                        ServerIndex server, const MemoryBudget& budget,
                                        OnDamage on_damage = OnDamage::kSetAside,
                                        const ImageLoader& load = LoadImage);

// Logs the saves that are newer than the checkpoint in use, but lack a file.
void WarnOfIncomplete(const Folder& folder, const Catalog& catalog);

// Refuses a folder whose newest checkpoint has a newer format.
absl::Status CheckFormat(const Folder& folder, const Catalog& catalog);

// As ReadCheckpoint, from the newest checkpoint that is not damaged. Fails if only damaged ones
// exist, or only ones that have lost a file.
absl::StatusOr<Restored> ReadNewest(const Folder& folder, ServerIndex server,
                                    const MemoryBudget& budget,
                                    OnDamage on_damage = OnDamage::kSetAside,
                                    const ImageLoader& load = LoadImage);

}  // namespace sluice::checkpoint
