#include "params/id_index.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "core/status.h"

namespace sluice::params {

IdIndex::IdIndex(int shard, uint64_t multiplier, PageAllocator& allocator, MetadataPool& metadata)
    : multiplier_(multiplier),
      key_scale_(kShards + shard),
      directory_(1, 0, &metadata),
      pages_(allocator, metadata),
      segments_(&metadata) {
  static_assert(uint64_t{2} * kShards << 32 == uint64_t{1} << kKeyBits);
}

IdIndex::IdIndex(const IdIndex& other)
    : multiplier_(other.multiplier_),
      key_scale_(other.key_scale_),
      key_shift_(other.key_shift_),
      mask_(other.mask_),
      directory_(other.directory_, other.directory_.get_allocator()),
      pages_(other.pages_),
      segments_(other.segments_, other.segments_.get_allocator()) {}

absl::Status IdIndex::Init() {
  RETURN_IF_ERROR(pages_.Append(kBucket * sizeof(IndexEntry)));
  std::fill_n(Entries(0), kBucket, IndexEntry{});
  segments_.push_back({0, 0});
  return absl::OkStatus();
}

// Each round looks at one bucket of every open probe, so no probe waits for memory by itself, and
// no branch depends on what a bucket holds.
void IdIndex::Find(std::span<Probe> probes, const int64_t* ids, IndexEntry** out) {
  constexpr size_t kAhead = 24;
  const auto prefetch = [](const Probe& probe) { __builtin_prefetch(probe.segment + probe.at); };
  for (size_t open = probes.size(), still_open = 0; open > 0; open = std::exchange(still_open, 0)) {
    for (size_t i = 0; i < std::min(kAhead, open); ++i) prefetch(probes[i]);
    for (size_t i = 0; i < open; ++i) {
      if (i + kAhead < open) prefetch(probes[i + kAhead]);
      const Probe probe = probes[i];
      const int64_t id = ids[probe.position];
      IndexEntry* bucket = probe.segment + probe.at;
      // A bucket's empty entries come last, since probes start at its start and Erase closes gaps.
      // So without a match among the first three, the last entry tells all.
      unsigned matches = 1 << (kBucket - 1);
      for (uint32_t j = 0; j + 1 < kBucket; ++j) matches |= unsigned{bucket[j].id == id} << j;
      IndexEntry* entry = bucket + std::countr_zero(matches);
      const bool occupied = !entry->state.unknown();
      out[probe.position] = occupied ? entry : nullptr;
      probes[still_open] = probe;
      probes[still_open].at = (probe.at + kBucket) & probe.mask;
      still_open += int{occupied} & int{entry->id != id};
    }
  }
}

IndexEntry* IdIndex::Find(int64_t id) const {
  const Probe probe = view().StartProbe(HashOf(id), 0);
  for (uint32_t at = probe.at; !probe.segment[at].state.unknown(); at = (at + 1) & mask_) {
    if (probe.segment[at].id == id) return probe.segment + at;
  }
  return nullptr;
}

absl::Status IdIndex::Insert(const IndexEntry& entry) {
  const uint64_t hash = HashOf(entry.id);
  while (true) {
    const uint32_t segment = SegmentOf(hash);
    RETURN_IF_ERROR(pages_.MakeWritable(segment));
    if (segments_[segment].count < (mask_ + 1u) * 13 / 16) {
      Put(segment, HomeOf(hash), entry);
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(Grow(hash));
  }
}

void IdIndex::Erase(int64_t id) {
  const uint64_t hash = HashOf(id);
  const uint32_t segment = SegmentOf(hash);
  const uint32_t mask = mask_;
  IndexEntry* entries = Entries(segment);
  uint32_t gap = HomeOf(hash);
  while (entries[gap].id != id) gap = (gap + 1) & mask;
  // An entry moves back into the gap if its probe passes there.
  for (uint32_t at = (gap + 1) & mask; !entries[at].state.unknown(); at = (at + 1) & mask) {
    if (((at - HomeOf(HashOf(entries[at].id))) & mask) < ((at - gap) & mask)) continue;
    entries[gap] = entries[at];
    gap = at;
  }
  entries[gap] = {};
  --segments_[segment].count;
}

inline void IdIndex::Put(uint32_t segment, uint32_t home, const IndexEntry& entry) {
  IndexEntry* entries = Entries(segment);
  while (!entries[home].state.unknown()) home = (home + 1) & mask_;
  entries[home] = entry;
  ++segments_[segment].count;
}

absl::Status IdIndex::Grow(uint64_t hash) {
  const uint32_t segment = SegmentOf(hash);
  const uint32_t capacity = mask_ + 1;
  std::array<IndexEntry, kSegmentEntries> moved;
  size_t count = 0;
  for (const IndexEntry& entry : std::span(Entries(segment), capacity)) {
    moved[count] = entry;
    count += entry.state.unknown() ? 0 : 1;
  }
  if (capacity < kSegmentEntries) {
    RETURN_IF_ERROR(pages_.Reallocate(segment, 2 * sizeof(IndexEntry) * capacity));
    mask_ = 2 * capacity - 1;
  } else {
    RETURN_IF_ERROR(pages_.Append(kSegmentEntries * sizeof(IndexEntry)));
    std::fill_n(Entries(pages_.size() - 1), kSegmentEntries, IndexEntry{});
    SplitDirectory(hash);
  }
  std::fill_n(Entries(segment), mask_ + 1, IndexEntry{});
  segments_[segment].count = 0;
  for (const IndexEntry& entry : std::span(moved).first(count)) {
    const uint64_t entry_hash = HashOf(entry.id);
    Put(SegmentOf(entry_hash), HomeOf(entry_hash), entry);
  }
  return absl::OkStatus();
}

void IdIndex::SplitDirectory(uint64_t hash) {
  const int depth = ++segments_[SegmentOf(hash)].depth;
  if (depth > kKeyBits - key_shift_) {
    std::pmr::vector<uint32_t> doubled(2 * directory_.size(), directory_.get_allocator());
    for (size_t i = 0; i < doubled.size(); ++i) doubled[i] = directory_[i / 2];
    directory_ = std::move(doubled);
    --key_shift_;
  }
  const size_t half = size_t{1} << (kKeyBits - key_shift_ - depth);
  std::fill_n(&directory_[(DirectorySlotOf(hash) | half) & ~(half - 1)], half, segments_.size());
  segments_.push_back({depth, 0});
}

}  // namespace sluice::params
