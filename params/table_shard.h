#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "absl/container/flat_hash_map.h"
#include "params/change_log.h"
#include "params/id_index.h"
#include "params/row_store.h"
#include "params/shard_image.h"
#include "params/table_context.h"

namespace sluice::params {

// New sightings of an id that has no row.
struct Sighting {
  int64_t id;
  uint32_t shard;
  // Where the id is in its caller's list.
  uint32_t position;
  // How often the id had been sighted, and how many sightings this adds.
  uint32_t before;
  uint32_t added = 1;
  // Set by TableShard::Reserve: the id's new row, or its new count.
  IdState after;
};

// The ids of a table that core/hash.h gives one shard number: their index, their rows with
// optimizer state, and the candidates, which are ids sighted too seldom to have a row yet. It
// decides admission and eviction by itself, without a look at any other shard.
//
// Callers hold its lock in the table's ShardLocks: shared for const methods, and exclusive for the
// others. A copy shares the pages, as with PageList. Wherever a method takes `steps`, that is the
// table's count of steps.
class TableShard {
 public:
  // `context` must outlive the shard and its copies.
  TableShard(int number, TableContext& context);
  TableShard(const TableShard& other);
  TableShard& operator=(const TableShard&) = delete;

  // Call it before anything else.
  absl::Status Init() { return index_.Init(); }

  const IdIndex& index() const { return index_; }
  const RowStore& store() const { return store_; }
  float* Row(uint32_t slot) const { return store_.Row(slot); }
  int64_t rows() const { return rows_; }
  int64_t candidates() const { return candidates_; }

  // Rises with each commit that had the shard locked.
  uint64_t sequence() const { return sequence_; }
  void CountCommit() { ++sequence_; }

  // These copy the pages that a snapshot still holds. A row must be writable before it is changed,
  // and in a table that tracks use, the index must be before any change at all.
  absl::Status MakeRowWritable(uint32_t slot) { return store_.MakeWritable(slot); }
  absl::Status MakeIndexWritable() { return index_.MakeWritable(); }

  // Gives the id its new index entry, and a slot if it is due a row. After a success, Commit or
  // Cancel must follow before the lock is released. The limit on rows is the caller's to check.
  absl::Status Reserve(Sighting& sighting, uint64_t steps);
  void Commit(const Sighting& sighting);
  void Cancel(const Sighting& sighting);

  // Makes the sightings so far part of later exports.
  void KeepSightings() { open_sightings_.clear(); }
  bool has_open_sightings() const { return !open_sightings_.empty(); }
  // Adds each id that has been sighted n times since then to the first n of `lookups`.
  void ListOpenSightings(std::vector<std::vector<int64_t>>& lookups) const;

  // Whether Evict has to look at the entries, once step number `steps` has ended.
  bool NeedsEviction(uint64_t steps) const { return IsOverLimit() || IsIdleScanDue(steps); }
  // Removes the entries that were idle for too long, and then those over the limits.
  void Evict(uint64_t steps);

  // Removes the id's row or sightings. Requires an entry, and a writable index.
  void Remove(const IndexEntry& entry);

  // Starts a new log of changes, and returns the one before, or null. A snapshot may share this
  // object meanwhile, since it never looks at the log.
  std::shared_ptr<const ChangeLog> RestartLog();
  bool has_log() const { return log_ != nullptr; }
  // Call it for each row that is written, or whose last use is. Thread-safe.
  void MarkChanged(uint32_t slot) const {
    if (log_ != nullptr) log_->Mark(slot);
  }

  // Copies these entries for a table with `options`. It leaves out the sightings since the last
  // step, because a job that resumes makes them again.
  absl::StatusOr<ShardImage> Export(std::span<const IndexEntry> entries,
                                    const TableOptions& options, uint64_t steps) const;
  // Adds the entries of an image that passes its Check. A failure may leave some of them added.
  absl::Status Import(const ShardImage& image, uint64_t steps);

 private:
  bool IsOverLimit() const {
    return (context_.evicts_when_full && rows_ > context_.row_limit) ||
           candidates_ > context_.candidate_limit;
  }
  // Shards take turns, so a step's share of the scan follows the batch size and not the table's.
  bool IsIdleScanDue(uint64_t steps) const {
    const uint64_t limit = context_.options.evict_after_idle_steps;
    return limit > 0 && (limit < 16 || (steps + number_) % (limit / 8) == 0);
  }
  void EvictIdle(uint64_t steps);
  // Evicts rows, or else candidates, to below `limit`.
  void EvictLeastRecent(bool rows, int64_t limit, uint64_t steps);
  absl::Status CheckImportedId(int64_t id) const;

  uint64_t sequence_ = 0;
  IdIndex index_;
  RowStore store_;
  TableContext& context_;
  const int number_;
  int64_t rows_ = 0;
  int64_t candidates_ = 0;
  // How many of each candidate's sightings were made since the last step.
  absl::flat_hash_map<int64_t, uint32_t, absl::Hash<int64_t>, std::equal_to<>,
                      std::pmr::polymorphic_allocator<std::pair<const int64_t, uint32_t>>>
      open_sightings_;
  // Null unless a checkpoint holds an earlier state of this shard.
  std::shared_ptr<ChangeLog> log_;
};

}  // namespace sluice::params
