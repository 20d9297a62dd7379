#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <vector>

#include "core/hash.h"
#include "params/pages.h"

namespace sluice::params {

// What a table has for an id: nothing, a count of sightings, or a row.
class Holding {
 public:
  static constexpr uint32_t kMaxSlots = 1u << 31;

  // Nothing when value-initialised.
  Holding() = default;
  static Holding Row(uint32_t slot) { return Holding(slot | kMaxSlots); }
  static Holding Sightings(uint32_t count) { return Holding(count); }

  bool empty() const { return bits_ == 0; }
  bool is_row() const { return bits_ >= kMaxSlots; }
  uint32_t slot() const { return bits_ - kMaxSlots; }
  uint32_t sightings() const { return bits_; }

 private:
  explicit Holding(uint32_t bits) : bits_(bits) {}

  uint32_t bits_;
};

struct IndexEntry {
  int64_t id;
  Holding holding;
  // The low bits of a step.
  uint32_t last_used;
};

using ShardSet = std::bitset<kShards>;

// Maps ids to entries by extendible hashing. The leading bits of an id's key choose a segment of
// one page, which is probed linearly from the start of a cache line. A segment that fills splits
// in two, so growth never moves more than one page at a time. Copies are snapshots, as with Pages.
//
// Keys begin with the logical shard, so a shard's entries are found without reading the others.
class IdIndex {
 public:
  explicit IdIndex(MemoryBudget budget);

  // Adds the first segment. Call it before anything else.
  absl::Status Init();

  // out[i] becomes the entry of ids[i], or null. They last until the index changes.
  // Requires at most kRowBatch ids.
  void Find(std::span<const int64_t> ids, IndexEntry** out) const;

  // Starts loading what Insert will need.
  void Prefetch(int64_t id) const;
  void set_growing_in_bulk(bool bulk) { pages_.set_growing_in_bulk(bulk); }

  // Requires a new id and a holding that is not empty. A failure changes no entry.
  absl::Status Insert(const IndexEntry& entry);

  // After this, entries may be changed and erased until the next copy is made.
  absl::Status OwnAll();

  // Requires that the id is there, and OwnAll or an Insert of it since the last copy.
  void Erase(int64_t id);

  // Calls visit(entry) for the entries of those shards, in no fixed order.
  template <typename Visit>
  void ForEach(const ShardSet& shards, const Visit& visit) const {
    for (const uint32_t segment : SegmentsOf(shards)) {
      for (const IndexEntry& entry : std::span(Entries(segment), kCapacity)) {
        if (!entry.holding.empty() && shards[ShardOf(entry.id)]) visit(entry);
      }
    }
  }

  uint64_t bytes() const { return pages_.bytes() + directory_.size() * sizeof(uint32_t); }

 private:
  static constexpr uint32_t kCapacity = 1024;
  static constexpr uint32_t kFull = kCapacity * 13 / 16;
  // Entries in a cache line.
  static constexpr uint32_t kBucket = 4;

  struct Segment {
    // How many leading bits its keys have in common.
    int depth;
    uint32_t count;
  };

  struct Address {
    uint64_t key;
    // Where probing starts.
    uint32_t home;
  };

  Address AddressOf(int64_t id) const;
  // Two shifts, because the depth may be 0.
  size_t DirectorySlot(uint64_t key) const { return key >> 1 >> (63 - depth_); }
  IndexEntry* Entries(uint32_t segment) const {
    return reinterpret_cast<IndexEntry*>(pages_[segment]);
  }
  std::vector<uint32_t> SegmentsOf(const ShardSet& shards) const;

  void Put(uint32_t segment, uint32_t home, const IndexEntry& entry);
  absl::Status Split(uint64_t key);

  // Random, so that no set of ids collides every time.
  uint64_t multiplier_ = RandomId();
  Pages pages_;
  std::vector<Segment> segments_;
  // The segment for each value of the leading `depth_` bits.
  std::vector<uint32_t> directory_ = {0};
  int depth_ = 0;
};

}  // namespace sluice::params
