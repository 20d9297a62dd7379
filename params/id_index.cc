#include "params/id_index.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "core/status.h"
#include "params/sum.h"

namespace sluice::params {

IdIndex::IdIndex(MemoryBudget budget) : pages_(kCapacity * sizeof(IndexEntry), std::move(budget)) {}

absl::Status IdIndex::Init() {
  RETURN_IF_ERROR(pages_.Append());
  std::fill_n(Entries(0), kCapacity, IndexEntry{});
  segments_.push_back({0, 0});
  return absl::OkStatus();
}

// Equally dense shards would all split at the same table size, and leave the whole index 40% full.
// So each shard squeezes its keys into a different part, from half to all, of its range.
inline IdIndex::Address IdIndex::AddressOf(int64_t id) const {
  static_assert(kShards == 256);
  const uint64_t shard = ShardOf(id);
  const uint64_t hash = Mix(id) * multiplier_;
  return {shard << 56 | (hash >> 32) * (kShards + shard) << 15,
          static_cast<uint32_t>(hash >> 22) & (kCapacity - kBucket)};
}

// Each round looks at one bucket of every open probe, so no probe waits for memory by itself, and
// no branch depends on what a bucket holds.
void IdIndex::Find(std::span<const int64_t> ids, IndexEntry** out) const {
  constexpr size_t kAhead = 24;
  struct Probe {
    IndexEntry* entries;
    uint32_t at;
    uint32_t i;
  };
  std::array<Probe, kRowBatch> probes;
  for (uint32_t i = 0; i < ids.size(); ++i) {
    const Address address = AddressOf(ids[i]);
    probes[i] = {Entries(directory_[DirectorySlot(address.key)]), address.home, i};
  }
  for (size_t open = ids.size(), still_open = 0; open > 0; open = std::exchange(still_open, 0)) {
    for (size_t ahead = 0; ahead < open + kAhead; ++ahead) {
      if (ahead < open) __builtin_prefetch(probes[ahead].entries + probes[ahead].at);
      if (ahead < kAhead) continue;
      const Probe probe = probes[ahead - kAhead];
      IndexEntry* bucket = probe.entries + probe.at;
      // A bucket's empty entries come last, since probes start at its start and Erase closes gaps.
      // So without a match among the first three, the last entry tells all.
      unsigned matches = 1 << (kBucket - 1);
      for (uint32_t i = 0; i + 1 < kBucket; ++i)
        matches |= unsigned{bucket[i].id == ids[probe.i]} << i;
      IndexEntry* entry = bucket + std::countr_zero(matches);
      const bool occupied = !entry->holding.empty();
      out[probe.i] = occupied ? entry : nullptr;
      probes[still_open] = {probe.entries, (probe.at + kBucket) % kCapacity, probe.i};
      still_open += int{occupied} & int{entry->id != ids[probe.i]};
    }
  }
}

void IdIndex::Prefetch(int64_t id) const {
  const Address address = AddressOf(id);
  const IndexEntry* entries = Entries(directory_[DirectorySlot(address.key)]);
  __builtin_prefetch(entries + address.home);
  __builtin_prefetch(entries + (address.home + kBucket) % kCapacity);
}

absl::Status IdIndex::Insert(const IndexEntry& entry) {
  const Address address = AddressOf(entry.id);
  while (true) {
    const uint32_t segment = directory_[DirectorySlot(address.key)];
    if (pages_.shared()) RETURN_IF_ERROR(pages_.Own(segment));
    if (segments_[segment].count < kFull) {
      Put(segment, address.home, entry);
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(Split(address.key));
  }
}

absl::Status IdIndex::OwnAll() {
  if (!pages_.shared()) return absl::OkStatus();
  for (size_t page = 0; page < pages_.size(); ++page) RETURN_IF_ERROR(pages_.Own(page));
  return absl::OkStatus();
}

void IdIndex::Erase(int64_t id) {
  const Address address = AddressOf(id);
  const uint32_t segment = directory_[DirectorySlot(address.key)];
  IndexEntry* entries = Entries(segment);
  uint32_t gap = address.home;
  while (entries[gap].id != id) gap = (gap + 1) % kCapacity;
  // An entry moves back into the gap if its probe passes there.
  for (uint32_t at = (gap + 1) % kCapacity; !entries[at].holding.empty();
       at = (at + 1) % kCapacity) {
    if ((at - AddressOf(entries[at].id).home) % kCapacity < (at - gap) % kCapacity) continue;
    entries[gap] = entries[at];
    gap = at;
  }
  entries[gap] = {};
  --segments_[segment].count;
}

std::vector<uint32_t> IdIndex::SegmentsOf(const ShardSet& shards) const {
  std::vector<uint32_t> segments;
  for (uint64_t shard = 0; shard < kShards; ++shard) {
    if (!shards[shard]) continue;
    const size_t last = DirectorySlot(((shard + 1) << 56) - 1);
    for (size_t slot = DirectorySlot(shard << 56); slot <= last; ++slot) {
      if (segments.empty() || segments.back() != directory_[slot]) {
        segments.push_back(directory_[slot]);
      }
    }
  }
  return segments;
}

void IdIndex::Put(uint32_t segment, uint32_t home, const IndexEntry& entry) {
  IndexEntry* entries = Entries(segment);
  while (!entries[home].holding.empty()) home = (home + 1) % kCapacity;
  entries[home] = entry;
  ++segments_[segment].count;
}

absl::Status IdIndex::Split(uint64_t key) {
  RETURN_IF_ERROR(pages_.Append());
  const uint32_t low = directory_[DirectorySlot(key)];
  const auto high = static_cast<uint32_t>(segments_.size());
  const int depth = segments_[low].depth + 1;
  if (depth > depth_) {
    std::vector<uint32_t> doubled(2 * directory_.size());
    for (size_t i = 0; i < doubled.size(); ++i) doubled[i] = directory_[i / 2];
    directory_ = std::move(doubled);
    depth_ = depth;
  }
  const size_t half = size_t{1} << (depth_ - depth);
  std::fill_n(&directory_[(DirectorySlot(key) | half) & ~(half - 1)], half, high);

  std::array<IndexEntry, kCapacity> moved;
  const auto end = std::copy_if(Entries(low), Entries(low) + kCapacity, moved.begin(),
                                [](const IndexEntry& entry) { return !entry.holding.empty(); });
  segments_[low] = {depth, 0};
  segments_.push_back({depth, 0});
  std::fill_n(Entries(low), kCapacity, IndexEntry{});
  std::fill_n(Entries(high), kCapacity, IndexEntry{});
  for (const IndexEntry& entry : std::span(moved.begin(), end)) {
    const Address address = AddressOf(entry.id);
    Put(directory_[DirectorySlot(address.key)], address.home, entry);
  }
  return absl::OkStatus();
}

}  // namespace sluice::params
