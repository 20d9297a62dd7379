#pragma once

#include <atomic>
#include <memory>

#include "core/memory/memory_budget.h"
#include "core/thread/fair_shared_mutex.h"
#include "params/parameter.h"
#include "params/shard_array.h"
#include "params/shard_locks.h"
#include "params/table_options.h"
#include "params/table_snapshot.h"

namespace sluice {

// The rows of an embedding table that fall to one server. The table holds the options and the count
// of steps, and routes each id to its TableShard by core/hash.h.
//
// Lookups only add rows and sightings, and a new row holds what the absent one read as. Rows leave
// only at the end of a step, by rules that look at one shard alone. So neither the order of the
// lookups within a step nor the number of servers changes anything.
//
// A call locks all the shards of its ids at once, so a lookup sees every update whole or not at
// all, and calls on other shards go on meanwhile. In a table that evicts or counts sightings, a
// step ages every shard, and so an update locks them all.
class Table final : public Parameter {
 public:
  // Each shard gets an equal part of `options.max_bytes`.
  static absl::StatusOr<std::unique_ptr<Table>> Create(TableOptions options, int servers,
                                                       MemoryBudget budget);

  // An empty table with a snapshot's options and steps, to be filled with RestoreShard.
  static absl::StatusOr<std::unique_ptr<Table>> Restore(TableOptions options, uint64_t steps,
                                                        MemoryBudget budget);

  // These three lock one shard and touch no other. They require 0 <= shard < kShards.
  //
  // Copies a shard as a snapshot would: without the sightings since the last step or KeepSightings.
  absl::StatusOr<ShardImage> ExportShard(int shard) const;
  // Adds the image's ids, which must be new and belong to `shard`. After a failure, drop the shard.
  absl::Status ImportShard(int shard, const ShardImage& image);
  // Forgets a shard. Its memory stays with the table, for other rows.
  void DropShard(int shard);

  // ImportShard into the shard that the image's ids belong to.
  absl::Status RestoreShard(const ShardImage& image);

  // Overwrites the values of the listed rows, and keeps their optimizer state. Otherwise it acts as
  // a gradient does, but is no step.
  absl::Status Assign(const SelectedRows& rows, ThreadPool& pool);

  // The rows that exist, sorted by id. `steps` is as in ReadRows.
  absl::StatusOr<SelectedRows> ReadAll(uint64_t* steps = nullptr);

  // Makes the sightings so far part of later snapshots, as a step does.
  void KeepSightings();

  // Shares the table's pages. While the snapshot lives, the table copies a page before changing it.
  std::unique_ptr<TableSnapshot> Snapshot() const;

  absl::Status CheckOn(const Variable& gradient, ThreadPool* pool) const override;
  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUpdate(UpdateKind kind,
                                                                std::span<const Gradient> gradients,
                                                                ThreadPool& pool) override;
  UpdateCost CostOfUpdate(const Variable& gradient) const override;
  absl::StatusOr<RowPromise> PromiseRows(const Variable& gradient, bool grow,
                                         ThreadPool& pool) override;
  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUse(std::span<const RowUse> uses,
                                                             ThreadPool& pool) override;
  void SetLearningRate(double lr) override;
  uint64_t BytesTouchedByUpdate(const Variable& gradient) const override;
  uint64_t steps() const override { return steps_; }
  int64_t rows() const override { return shards_.rows(); }
  uint64_t bytes() const override;

 private:
  class Update;
  class Use;

  Table(const TableOptions& options, uint64_t steps, MemoryBudget budget);

  absl::StatusOr<LoDTensor> GatherRows(std::span<const int64_t> ids, ThreadPool& pool,
                                       std::vector<int64_t>* absent, uint64_t& steps) override;
  // Fails if that many new rows cannot fit. Trying would leave the table holding all that was free.
  absl::Status CheckMemoryFor(size_t new_rows) const;
  const params::TableContext& context() const { return shards_.context(); }

  const MemoryBudget budget_;

  // Puts updates, changes of rate and snapshots in one order, and guards the two members below it.
  // It is taken before any shard's lock. Lookups never take it.
  mutable FairSharedMutex update_mutex_;
  // With the current learning rate.
  Optimizer optimizer_;
  // May be read without the lock.
  std::atomic<uint64_t> steps_;

  mutable params::ShardLocks shard_locks_;
  params::ShardArray shards_;
};

}  // namespace sluice
