#pragma once

#include <vector>

#include "server/checkpoint/manager.h"
#include "server/checkpoint/snapshot.h"

namespace sluice {

// A running partition at one position of its journal, from which a backup begins. Like the snapshot
// in it, it shares the partition's memory. Not thread-safe.
struct PartitionCopy {
  // `checkpoints` is null for an engine that takes none. UNAVAILABLE means: try again soon.
  static absl::StatusOr<PartitionCopy> Take(const checkpoint::EngineParts& engine,
                                            const checkpoint::CheckpointManager* checkpoints);

  ServerIndex index;
  checkpoint::Snapshot snapshot;
  v1::CopyState state;
  // What was under way. A backup applies these after loading the other two.
  std::vector<RecordPtr> open_work;
};

}  // namespace sluice
