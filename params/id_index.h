#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/hash.h"
#include "params/page_list.h"

namespace sluice::params {

// What a table knows of an id: nothing, how often it was sighted, or which slot has its row.
class IdState {
 public:
  static constexpr uint32_t kMaxSlots = 1u << 31;

  // Unknown when value-initialised.
  IdState() = default;
  static IdState Row(uint32_t slot) { return IdState(slot | kMaxSlots); }
  static IdState Candidate(uint32_t sightings) { return IdState(sightings); }

  bool unknown() const { return bits_ == 0; }
  bool is_row() const { return bits_ >= kMaxSlots; }
  // Requires is_row().
  uint32_t slot() const { return bits_ - kMaxSlots; }
  // Requires !is_row().
  uint32_t sightings() const { return bits_; }

 private:
  explicit IdState(uint32_t bits) : bits_(bits) {}

  uint32_t bits_;
};

// An entry whose state is unknown is an empty one.
struct IndexEntry {
  int64_t id;
  IdState state;
  // The low bits of the step of the id's last use.
  uint32_t last_used;
};

// Maps the ids of one shard to entries, by extendible hashing. Not thread-safe. A copy shares
// the pages, as with PageList.
//
// The leading bits of an id's key choose a segment, which is probed linearly from the start of a
// bucket. The first segment starts as one bucket and doubles until it is a full page. From then on
// a segment that fills splits in two, so growth never moves more than one page at a time.
class IdIndex {
 public:
  // Entries in a full segment.
  static constexpr uint32_t kSegmentEntries = 1024;

  // A search for one id that has not looked at any entry yet.
  struct Probe {
    IndexEntry* segment;
    uint16_t at;
    // The segment's number of entries, less one.
    uint16_t mask;
    // Which of the batch's ids this is.
    uint32_t position;
  };

  // All that it takes to start a probe. A default view is that of an empty index.
  struct View {
    Probe StartProbe(uint64_t hash, uint32_t position) const {
      std::byte* segment = pages[directory[DirectorySlotOf(hash, key_scale, key_shift)]];
      return {reinterpret_cast<IndexEntry*>(segment), HomeOf(hash, mask), mask, position};
    }

    const uint32_t* directory = &kOnlySegment;
    std::byte* const* pages = &empty_page_;
    uint32_t key_scale = 0;
    uint16_t key_shift = 0;
    uint16_t mask = kBucket - 1;
  };

  static uint64_t Hash(int64_t id, uint64_t multiplier) { return Mix(id) * multiplier; }

  // `multiplier` is random, so that no set of ids collides every time.
  IdIndex(int shard, uint64_t multiplier, PageAllocator& allocator, MetadataPool& metadata);
  IdIndex(const IdIndex& other);
  IdIndex& operator=(const IdIndex&) = delete;

  // Adds the first segment. Call it before anything else.
  absl::Status Init();

  // Lasts until the next Insert.
  View view() const { return {directory_.data(), pages_.data(), key_scale_, key_shift_, mask_}; }

  // Runs the probes together, and uses them up. They may be of different indexes. out[i] becomes
  // the entry of ids[i], or null. An entry stays where it is until its index changes.
  static void Find(std::span<Probe> probes, const int64_t* ids, IndexEntry** out);
  IndexEntry* Find(int64_t id) const;

  // Starts loading what Insert will need.
  void Prefetch(int64_t id) const {
    const Probe probe = view().StartProbe(HashOf(id), 0);
    __builtin_prefetch(probe.segment + probe.at);
    __builtin_prefetch(probe.segment + ((probe.at + kBucket) & mask_));
  }

  // Requires a new id and a known state. A failure changes no entry.
  absl::Status Insert(const IndexEntry& entry);

  // After this, entries may be changed and erased.
  absl::Status MakeWritable() { return pages_.MakeAllWritable(); }

  // Requires that the id is there, and MakeWritable or an Insert of it since the index was copied.
  void Erase(int64_t id);

  // Calls visit(entry) for each entry, in no fixed order.
  template <typename Visit>
  void ForEach(const Visit& visit) const {
    for (uint32_t segment = 0; segment < pages_.size(); ++segment) {
      for (const IndexEntry& entry : std::span(Entries(segment), mask_ + 1)) {
        if (!entry.state.unknown()) visit(entry);
      }
    }
  }

 private:
  // Entries in a cache line.
  static constexpr uint32_t kBucket = 4;
  static constexpr int kKeyBits = 41;

  struct Segment {
    // How many leading bits its keys have in common.
    int depth;
    uint32_t count;
  };

  static size_t DirectorySlotOf(uint64_t hash, uint32_t key_scale, int key_shift) {
    return (hash >> 32) * key_scale >> key_shift;
  }
  // Where probing starts in a segment.
  static uint16_t HomeOf(uint64_t hash, uint16_t mask) {
    return hash >> 22 & mask & ~(kBucket - 1);
  }

  uint64_t HashOf(int64_t id) const { return Hash(id, multiplier_); }
  size_t DirectorySlotOf(uint64_t hash) const {
    return DirectorySlotOf(hash, key_scale_, key_shift_);
  }
  uint32_t SegmentOf(uint64_t hash) const { return directory_[DirectorySlotOf(hash)]; }
  uint16_t HomeOf(uint64_t hash) const { return HomeOf(hash, mask_); }
  IndexEntry* Entries(uint32_t segment) const {
    return reinterpret_cast<IndexEntry*>(pages_[segment]);
  }

  void Put(uint32_t segment, uint32_t home, const IndexEntry& entry);
  // Makes room in the full segment of `hash`, by doubling or splitting it.
  absl::Status Grow(uint64_t hash);
  // Gives the upper half of the keys of the segment of `hash` to the page that was added last.
  void SplitDirectory(uint64_t hash);

  // What a default View points at. They are never written.
  static constexpr uint32_t kOnlySegment = 0;
  static inline IndexEntry empty_bucket_[kBucket] = {};
  static inline std::byte* const empty_page_ = reinterpret_cast<std::byte*>(empty_bucket_);

  const uint64_t multiplier_;
  // Equally full shards would all split at the same table size, and leave every index 40% full. So
  // each shard squeezes its keys into a different part, from half to all, of the range of keys.
  const uint32_t key_scale_;
  // The directory goes by the key's bits above this many.
  uint16_t key_shift_ = kKeyBits;
  // The number of entries in each segment, less one.
  uint16_t mask_ = kBucket - 1;
  std::pmr::vector<uint32_t> directory_;
  // One page for each segment.
  PageList pages_;
  std::pmr::vector<Segment> segments_;
};

}  // namespace sluice::params
