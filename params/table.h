#pragma once

#include <memory>

#include "core/memory/memory_budget.h"
#include "params/parameter.h"
#include "params/sum.h"
#include "params/table_options.h"
#include "params/table_reads.h"
#include "params/table_snapshot.h"
#include "params/table_state.h"

namespace sluice {

// The rows of an embedding table that fall to one server. The table holds the options and the count
// of steps, and routes each id to its TableShard by core/hash.h.
//
// Lookups only add rows and sightings, and a new row holds what the absent one read as. Rows leave
// by themselves only at the end of a step, by rules that look at one shard alone. So neither the
// order of the lookups within a step nor the number of servers changes anything.
//
// A call locks all the shards of its ids at once, so a lookup sees every update whole or not at
// all, and calls on other shards go on meanwhile. In a table that evicts or counts sightings, a
// step ages every shard, and so an update locks them all.
class Table final : public Parameter {
 public:
  // Each shard gets an equal part of `options.max_bytes`.
  static absl::StatusOr<std::unique_ptr<Table>> Create(TableOptions options, int servers,
                                                       const MemoryBudget& budget);

  // An empty table with a snapshot's options and steps, to be filled with RestoreShard.
  static absl::StatusOr<std::unique_ptr<Table>> Restore(TableOptions options, uint64_t steps,
                                                        const MemoryBudget& budget,
                                                        uint64_t optimizer_start = 0);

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

  // Creates or replaces the listed rows, whatever their sightings, with fresh optimizer state. With
  // an `array`, it replaces only that: 0 is the values, and those of the state follow. Neither is a
  // step. Requires that CheckNewRows passed.
  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareSetRows(
      const SelectedRows& rows, ThreadPool& pool, std::optional<uint32_t> array = {});
  absl::Status CheckNewRows(const SelectedRows& rows, ThreadPool& pool, uint32_t array = 0) const;
  // As PromiseRows, for PrepareSetRows.
  absl::StatusOr<RowPromise> PromiseNewRows(const SelectedRows& rows, bool grow, ThreadPool& pool);
  // Forgets the rows and sightings of those of `ids` that have any. `ids` must outlive the change.
  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareDeleteRows(std::span<const int64_t> ids);

  // Whether a lookup of rows that exist leaves anything to record. It takes no lock.
  bool tracks_use() const { return context().tracks_use; }
  // With the current optimizer.
  TableOptions options() const;
  // Fails if the table cannot take these options, because it has rows outside their height.
  absl::Status CheckRowsFit(const TableOptions& options) const;
  // Requires the same width, an optimizer that keeps the state, and that no change is being
  // prepared meanwhile. Rows beyond a lower budget leave at the next step if the table evicts, and
  // otherwise stay.
  void SetOptions(const TableOptions& options);
  // A copy with other options of the same width, whose optimizer state is fresh and counts as
  // having taken `optimizer_steps`.
  absl::StatusOr<std::unique_ptr<Table>> CopyWithFreshState(const TableOptions& options,
                                                            uint64_t optimizer_steps = 0) const;

  // bool [ids]: whether each has a row.
  absl::StatusOr<LoDTensor> HasRows(std::span<const int64_t> ids) const {
    return params::FindRows(state_, ids);
  }
  // The next rows of a scan, in about `most_bytes` at most. It locks one shard at a time.
  absl::StatusOr<SelectedRows> Scan(ScanPosition& position, uint64_t most_bytes,
                                    uint32_t array = 0) const {
    return params::ScanRows(state_, position, most_bytes, array);
  }
  // The rows that exist, sorted by id. `steps` is as in ReadRows.
  absl::StatusOr<SelectedRows> ReadAll(uint64_t* steps = nullptr);

  // Makes the sightings so far part of later snapshots, as a step does.
  void KeepSightings();
  // The ids of lookups that would make the sightings which a snapshot leaves out.
  std::vector<std::vector<int64_t>> OpenSightings() const;

  // Shares the table's pages. While the snapshot lives, the table copies a page before changing it.
  std::unique_ptr<TableSnapshot> Snapshot() const;
  // The same, and the snapshot knows what has changed since the last such call, if it can.
  std::unique_ptr<TableSnapshot> SnapshotWithChanges();

  absl::Status CheckOn(const Variable& gradient, ElementCheck elements) const override;
  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUpdate(UpdateKind kind,
                                                                std::span<const Gradient> gradients,
                                                                ThreadPool& pool) override;
  UpdateCost CostOfUpdate(const Variable& gradient) const override;
  absl::StatusOr<RowPromise> PromiseRows(const Variable& gradient, bool grow,
                                         ThreadPool& pool) override;
  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUse(std::span<const RowUse> uses,
                                                             ThreadPool& pool) override;
  absl::StatusOr<RowPointers> PointAtRows(std::span<const int64_t> ids, ThreadPool& pool,
                                          std::vector<int64_t>* absent, uint64_t& steps) override {
    return params::PointAtRows(state_, ids, pool, absent, steps);
  }
  void SetLearningRate(double lr) override;
  Optimizer optimizer() const override;
  int64_t optimizer_steps() const override {
    return StepsOfOptimizer(state_.steps, state_.optimizer_start);
  }
  void SetOptimizer(const Optimizer& optimizer) override;
  uint64_t BytesTouchedByUpdate(const Variable& gradient) const override;
  uint64_t steps() const override { return state_.steps; }
  int64_t rows() const override { return state_.shards.rows(); }
  uint64_t bytes() const override;

 private:
  Table(const TableOptions& options, uint64_t steps, uint64_t optimizer_start,
        const MemoryBudget& budget)
      : state_(options, steps, optimizer_start, budget) {}

  absl::StatusOr<LoDTensor> GatherRows(std::span<const int64_t> ids, ThreadPool& pool,
                                       std::vector<int64_t>* absent, uint64_t& steps) override {
    return params::LookUpRows(state_, ids, pool, absent, steps);
  }
  absl::StatusOr<params::MergedRows> DistinctRows(const SelectedRows& rows, ThreadPool& pool) const;
  // Requires the lock of updates, and that of any shard.
  TableOptions CurrentOptions() const;
  const params::TableContext& context() const { return state_.context(); }

  params::TableState state_;
};

}  // namespace sluice
