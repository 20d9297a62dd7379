#pragma once

#include <cstdint>
#include <optional>

#include "params/shard_array.h"

namespace sluice {

// A table at one step, without the sightings made since. Thread-safe, and may outlive the table.
// Wherever a method takes a shard, that is below kShards. Another server's shard is empty.
class TableSnapshot {
 public:
  // What has changed since the snapshot before, at which the table had taken `since_steps`.
  struct Changes {
    params::ShardArray::ChangeLogs logs;
    uint64_t since_steps = 0;
  };

  TableSnapshot(const TableOptions& options, uint64_t steps, uint64_t optimizer_start,
                const params::ShardArray& shards, std::optional<Changes> changes = {})
      : options_(options),
        steps_(steps),
        optimizer_start_(optimizer_start),
        shards_(shards),
        changes_(std::move(changes)) {}

  // With the current optimizer.
  const TableOptions& options() const { return options_; }
  uint64_t steps() const { return steps_; }
  // The steps that the table had taken when its optimizer's state was fresh.
  uint64_t optimizer_start() const { return optimizer_start_; }
  int64_t rows() const { return shards_.rows(); }

  absl::StatusOr<ShardImage> ReadShard(int shard) const {
    return shards_.Export(shard, options_, steps_);
  }
  // Passes the shard on in pieces of a few megabytes. With `changes_only`, which requires
  // knows_changes(), it leaves out what the snapshot before has as it is now.
  absl::Status ReadPieces(int shard, bool changes_only, ShardSink sink) const;

  bool knows_changes() const { return changes_.has_value(); }
  // The ids that have left since the snapshot before. Some may have come back.
  std::span<const int64_t> RemovedIds(int shard) const;
  // About how many bytes all rows and candidates take in a file, and how many those that have
  // changed or left. The second requires knows_changes().
  uint64_t BytesOfAll() const;
  uint64_t BytesOfChanges() const;

 private:
  bool HasChanged(int shard, const params::IndexEntry& entry) const;

  const TableOptions options_;
  const uint64_t steps_;
  const uint64_t optimizer_start_;
  const params::ShardArray shards_;
  // It comes after the shards, which keep the memory of its logs alive.
  const std::optional<Changes> changes_;
};

}  // namespace sluice
