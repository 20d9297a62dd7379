#pragma once

#include <cstdint>

#include "params/shard_array.h"

namespace sluice {

// A table at one step, without the sightings made since. Thread-safe, and may outlive the table.
class TableSnapshot {
 public:
  TableSnapshot(const TableOptions& options, uint64_t steps, const params::ShardArray& shards)
      : options_(options), steps_(steps), shards_(shards) {}

  // With the current learning rate.
  const TableOptions& options() const { return options_; }
  uint64_t steps() const { return steps_; }
  // Requires 0 <= shard < kShards. Another server's shard is empty.
  absl::StatusOr<ShardImage> ReadShard(int shard) const { return shards_.Export(shard, steps_); }

 private:
  const TableOptions options_;
  const uint64_t steps_;
  const params::ShardArray shards_;
};

}  // namespace sluice
