#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/thread/thread_pool.h"
#include "params/shard_set.h"
#include "params/table_shard.h"

namespace sluice::params {

// The shards of one table by their numbers, and the work that spans several of them. A shard exists
// from its first entry on, so a server pays nothing for the shards of other servers.
//
// Callers hold the locks of the shards that a call touches. A copy is a snapshot, and needs none.
// It shares the shards, and the original copies a shard before it changes that.
class ShardArray {
 public:
  // The shard of an id, and what that shard knows of it.
  struct Location {
    uint32_t shard;
    IdState state;
  };

  using ChangeLogs = std::array<std::shared_ptr<const ChangeLog>, kShards>;

  explicit ShardArray(std::shared_ptr<TableContext> context);
  ShardArray(const ShardArray& other);
  ShardArray& operator=(const ShardArray&) = delete;
  ~ShardArray();

  TableContext& context() const { return *context_; }

  // Null if the shard does not exist.
  TableShard* operator[](size_t number) const { return shards_[number].get(); }
  // Requires that the shard does not exist.
  absl::Status Create(int number);
  void Drop(int number);
  // Must follow TableShard::Reserve, whether or not that succeeded, before Find, Locate or Row.
  void UpdateRoute(size_t number);

  // Finds up to kRowBatch ids, whichever shards they are in, with their loads from memory
  // overlapped. entries[i] becomes the entry of ids[i] or null, and shards[i] its shard's number.
  void Find(std::span<const int64_t> ids, IndexEntry** entries, uint8_t* shards) const;
  // Finds any number of ids, across `pool` if that is not null. Returns whether each has a row.
  bool Locate(std::span<const int64_t> ids, Location* out, ThreadPool* pool) const;
  // Requires that the id has a row.
  float* Row(Location location) const {
    return RowStore::RowIn(routes_[location.shard].row_pages, page_shift_, stride_,
                           location.state.slot());
  }

  // Must succeed before these shards are changed. Each row that is to be written must also be made
  // writable by its shard. Changing or erasing entries takes `indexes`, which a table that tracks
  // use always gets.
  absl::Status MakeWritable(const ShardSet& shards, bool indexes = false);
  // Records that those of `ids` that have an entry were used in the step after `steps`.
  void MarkUsed(std::span<const int64_t> ids, uint64_t steps, ThreadPool& pool);
  // Notes in the shards' logs that these rows are written.
  void MarkChanged(std::span<const Location> locations, ThreadPool& pool);
  // Removes the entries of those of `ids` that have one. Requires writable indexes.
  void Remove(std::span<const int64_t> ids);
  // Raises the sequence numbers of these shards.
  void CountCommit(const ShardSet& shards);

  // Makes the sightings so far part of later snapshots, in every shard. That is a commit on them.
  void KeepSightings();
  // Keeps the sightings and evicts in every shard, once step number `steps` has ended.
  void EndStep(uint64_t steps, ThreadPool& pool);

  // Starts new logs of changes in all shards. Returns those before, unless they miss a change. A
  // shard that is new since then has none.
  std::optional<ChangeLogs> RestartLogs();
  // For a change that the logs cannot tell.
  void SpoilLogs() { logs_are_whole_ = false; }

  // The arguments are those of TableShard's.
  absl::StatusOr<ShardImage> Export(int number, const TableOptions& options, uint64_t steps) const;
  // The same in pieces of a few megabytes, for the entries that `wanted` accepts.
  absl::Status ExportPieces(int number, const TableOptions& options, uint64_t steps,
                            absl::FunctionRef<bool(const IndexEntry&)> wanted,
                            ShardSink sink) const;
  absl::Status Import(int number, const ShardImage& image, uint64_t steps);

  // The calls below need no lock.
  int64_t rows() const { return rows_; }
  // Whether `count` new rows could be more than a table that refuses when full has room for,
  // beside the rows that it has promised.
  bool MayRefuse(int64_t count) const {
    return context_->refuses_when_full &&
           count + context_->promised.count() > context_->row_limit - most_rows_in_a_shard_;
  }
  // Counts `added` new rows, after which the fullest of their shards has `most_in_a_shard`.
  void CountNewRows(int64_t added, int64_t most_in_a_shard);

 private:
  // Where a shard's lists are. A batch of ids reads this of nearly every shard, and packed together
  // the routes stay in the processor's first cache, which the shard objects would not.
  struct alignas(32) Route {
    IdIndex::View index;
    std::byte* const* row_pages = nullptr;
  };

  // Replaces a shard that a snapshot holds with a copy, which still shares its pages.
  void Unshare(size_t number);

  // It comes first, because the shards return their pages to it.
  const std::shared_ptr<TableContext> context_;
  std::array<std::shared_ptr<TableShard>, kShards> shards_;
  // A snapshot has no routes, because it is only exported.
  std::vector<Route> routes_;
  const uint32_t page_shift_ = RowStore::PageShiftOf(context_->stride);
  const uint32_t stride_ = context_->stride;
  // Whether the shard has ever existed, and so has been charged for.
  std::array<bool, kShards> charged_ = {};
  const bool is_snapshot_ = false;
  std::atomic<bool> logs_are_whole_ = false;
  std::atomic<int64_t> rows_ = 0;
  // No shard has more rows than this.
  std::atomic<int64_t> most_rows_in_a_shard_ = 0;
};

}  // namespace sluice::params
