#pragma once

#include <memory>

#include "core/memory/memory_budget.h"
#include "params/parameter.h"

namespace sluice {

// All that a table knows of one logical shard, in no particular order.
struct ShardImage {
  // int64 [rows].
  LoDTensor ids;
  // int32 [rows]: steps since the last use. 0 in a table that neither evicts nor counts sightings.
  LoDTensor idle;
  // float32 [rows, n]: each row's values, then its optimizer state.
  LoDTensor rows;
  // int64 [ids, 3]: id, sightings and idle steps of each id that is not admitted yet.
  LoDTensor candidates;
};

// A table at one step, without the sightings made since. Thread-safe, and may outlive the table.
class TableSnapshot {
 public:
  virtual ~TableSnapshot() = default;

  // With the current learning rate.
  virtual const TableOptions& options() const = 0;
  virtual uint64_t steps() const = 0;
  // Requires 0 <= shard < kShards. Another server's shard is empty.
  virtual absl::StatusOr<ShardImage> ReadShard(int shard) const = 0;
};

// The rows of an embedding table that fall to one server, by the shards of core/hash.h.
//
// Lookups only add rows and sightings, and a new row holds what the absent one read as. Rows leave
// only at the end of a step, by rules that look at one shard alone. So neither the order of the
// lookups within a step nor the number of servers changes anything.
class Table : public Parameter {
 public:
  // Each logical shard gets an equal part of `options.max_bytes`.
  static absl::StatusOr<std::unique_ptr<Table>> Create(TableOptions options, int servers,
                                                       MemoryBudget budget);

  // An empty table with a snapshot's options and steps, to be filled with RestoreShard.
  static absl::StatusOr<std::unique_ptr<Table>> Restore(TableOptions options, uint64_t steps,
                                                        MemoryBudget budget);

  // Adds a shard that the table does not hold yet. After a failure, discard the table.
  virtual absl::Status RestoreShard(const ShardImage& image) = 0;

  // Overwrites the values of the listed rows, and keeps their optimizer state. Otherwise it acts as
  // a gradient does, but is no step.
  virtual absl::Status Assign(const SelectedRows& rows, ThreadPool& pool) = 0;

  // The rows that exist, sorted by id.
  virtual absl::StatusOr<SelectedRows> ReadAll() = 0;

  // Makes the sightings so far part of later snapshots, as a step does.
  virtual void KeepSightings() = 0;

  // Shares the table's pages. While the snapshot lives, the table copies a page before changing it.
  virtual std::unique_ptr<TableSnapshot> Snapshot() const = 0;
};

// Writes the `options.width` floats that a new row starts with. Jobs that resume from a checkpoint
// rely on them, so they never change.
void InitialRow(const TableOptions& options, int64_t id, float* out);

// Refuses options that no table can follow, naming the option.
absl::Status CheckTableOptions(const TableOptions& options);

}  // namespace sluice
