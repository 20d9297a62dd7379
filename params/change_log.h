#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "params/metadata_pool.h"

namespace sluice::params {

// Which rows of one shard have changed since a snapshot, and which ids have left it. Only Mark may
// be called by several threads at once.
class ChangeLog {
 public:
  // The shard has used that many slots so far. Any later slot counts as changed.
  ChangeLog(uint32_t slots, MetadataPool& metadata)
      : slots_(slots), marks_((slots + 63) / 64, 0, &metadata), removed_(&metadata) {}

  void Mark(uint32_t slot) {
    if (slot >= slots_) return;
    const std::atomic_ref word(marks_[slot / 64]);
    if ((word.load(std::memory_order_relaxed) & BitOf(slot)) != 0) return;
    word.fetch_or(BitOf(slot), std::memory_order_relaxed);
  }

  void AddRemoved(int64_t id) {
    constexpr size_t kSpareIds = 1024;
    complete_ &= removed_.size() < slots_ + kSpareIds;
    if (complete_) removed_.push_back(id);
  }

  bool HasChanged(uint32_t slot) const {
    return slot >= slots_ || (marks_[slot / 64] & BitOf(slot)) != 0;
  }
  // An upper bound on the changed rows of the shard, which now has used that many slots.
  uint64_t CountChanged(uint32_t slots_now) const {
    uint64_t count = slots_now - slots_;
    for (const uint64_t word : marks_) count += __builtin_popcountll(word);
    return count;
  }
  // An id may be listed although it has come back since.
  std::span<const int64_t> removed() const { return removed_; }
  // False once so many ids have left that listing them would cost more than the shard.
  bool complete() const { return complete_; }

 private:
  static uint64_t BitOf(uint32_t slot) { return uint64_t{1} << slot % 64; }

  const uint32_t slots_;
  std::pmr::vector<uint64_t> marks_;
  std::pmr::vector<int64_t> removed_;
  bool complete_ = true;
};

}  // namespace sluice::params
