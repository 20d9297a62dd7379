#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "params/id_index.h"
#include "params/rule.h"
#include "params/table.h"

namespace sluice::params {

// What a row and a sighted id count against TableOptions::max_bytes. The index's share is an
// average, because the true one depends on the number of servers.
inline constexpr uint64_t kIndexBytesPerId = 28;
uint64_t BytesPerRow(const TableOptions& options);

// All that a table is at one moment. Copies are snapshots, as with Pages.
struct TableData {
  TableData(const TableOptions& table_options, const MemoryBudget& budget);

  float* Row(uint32_t slot) const {
    return reinterpret_cast<float*>(pages[slot >> page_shift]) +
           (slot & ((1u << page_shift) - 1)) * stride;
  }
  uint32_t IdleSteps(const IndexEntry& entry) const {
    return static_cast<uint32_t>(steps) - entry.last_used;
  }
  // Whether IndexEntry::last_used is kept up.
  bool tracks_use() const {
    return options.evict_after_idle_steps > 0 || options.admit_after > 1 ||
           options.when_full == TableOptions::WhenFull::kEvict;
  }

  absl::StatusOr<ShardImage> ReadShard(int shard) const;

  TableOptions options;
  StateLayout layout;
  // Floats in a row with its state.
  int64_t stride;
  // A page holds 2^page_shift rows.
  int page_shift;
  uint64_t steps = 0;
  IdIndex index;
  Pages pages;
  // By shard.
  std::array<int64_t, kShards> rows{};
  std::array<int64_t, kShards> candidates{};
  // Since the last step. A job that resumes from a snapshot makes these lookups again.
  absl::flat_hash_map<int64_t, uint32_t> open_sightings;
};

// Decides which ids have rows: admission, room and eviction. Not thread-safe. A call that fails
// changes nothing that a reader can see.
class TableStore {
 public:
  TableStore(const TableOptions& options, uint64_t steps, const MemoryBudget& budget);

  absl::Status Init() { return data_.index.Init(); }
  const TableData& data() const { return data_; }
  void SetLearningRate(double lr) { SetRate(data_.options.optimizer, lr); }

  // Whether CheckRoom could refuse `count` ids.
  bool MayRefuse(int64_t count) const;
  // Whether ReserveSightings would find room. Requires distinct ids.
  absl::Status CheckRoom(std::span<const int64_t> ids) const;

  // An id that has no row, its sightings so far, and those that a change adds.
  struct Newcomer {
    int64_t id;
    uint32_t sightings;
    uint32_t added = 1;
  };

  // Those of the distinct `ids` that have no row. `counts` has their new sightings, or is empty
  // for one each.
  std::vector<Newcomer> NewcomersAmong(std::span<const int64_t> ids,
                                       std::span<const uint32_t> counts = {}) const;
  // Reserves entries and rows. CommitSightings or CancelSightings must follow a success.
  absl::Status ReserveSightings(std::span<const Newcomer> newcomers);
  void CommitSightings(std::span<const Newcomer> newcomers);
  void CancelSightings(std::span<const Newcomer> newcomers);

  // Makes the rows among `holdings` safe to write.
  absl::Status OwnRows(std::span<const Holding> holdings);

  // Must have succeeded since the last snapshot before MarkUsed and EndStep.
  absl::Status OwnIndex();
  void MarkUsed(std::span<const int64_t> ids);
  void KeepSightings() { data_.open_sightings.clear(); }
  // Counts a step, and evicts.
  void EndStep();

  absl::Status RestoreShard(const ShardImage& image);

 private:
  bool Admits(const Newcomer& id) const {
    return id.sightings + id.added >= data_.options.admit_after;
  }
  absl::Status CheckRoomFor(std::span<const Newcomer> newcomers) const;
  void SetGrowingInBulk(bool bulk);
  // Makes the last `count` of free_slots_ exist and safe to write.
  absl::Status ReserveSlots(size_t count);
  absl::Status Enter(std::span<const Newcomer> newcomers);
  void Remove(const IndexEntry& entry);
  void EvictIdle();
  void EvictOverLimit(bool rows);

  TableData data_;
  // For each shard.
  int64_t row_limit_ = INT64_MAX;
  int64_t candidate_limit_ = INT64_MAX;
  // Taken from the back.
  std::vector<uint32_t> free_slots_;
};

}  // namespace sluice::params
