#include "params/admission.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "absl/container/flat_hash_set.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/parallel.h"

namespace sluice::params {
namespace {

// How many sightings are worth sorting by shard, and handing to another thread.
constexpr size_t kSightingGrain = 2048;
// From this many on, the table grows on huge pages.
constexpr size_t kBulkSightings = 16384;
// How many index entries or rows are on their way from memory.
constexpr size_t kSightingsAhead = 16;

// The processor follows longer rows by itself.
void PrefetchForWriting(const float* row, int64_t floats) {
  for (int64_t i = 0; i < std::min<int64_t>(floats, 64); i += 16) __builtin_prefetch(row + i, 1);
}

// Fails if the rows that are due cannot fit. Trying would leave the table holding all that was
// free.
absl::Status CheckMemory(const ShardArray& shards, std::span<const Sighting> sightings) {
  const TableContext& context = shards.context();
  const uint32_t admit_after = context.admit_after;
  const int64_t due = std::count_if(sightings.begin(), sightings.end(), [&](const Sighting& one) {
    return one.before + one.added >= admit_after;
  });
  const MemoryBudget& budget = context.budget;
  const uint64_t needed = (shards.rows() + due) * context.stride * sizeof(float);
  const uint64_t has = context.row_pages.bytes();
  if (needed <= has || needed - has <= budget.free()) return absl::OkStatus();
  return ResourceExhausted("the table cannot grow by ", due, " rows: the server has used ",
                           FormatBytes(budget.limit() - budget.free()), " of ",
                           FormatBytes(budget.limit()),
                           "; raise --max-memory, add servers, or let the table evict");
}

}  // namespace

std::vector<Sighting> SightingsOf(std::span<const int64_t> ids,
                                  const ShardArray::Location* locations, uint32_t added) {
  const auto lacks_row = [](const ShardArray::Location& one) { return !one.state.is_row(); };
  const size_t count = std::count_if(locations, locations + ids.size(), lacks_row);
  std::vector<Sighting> sightings;
  sightings.reserve(count);
  for (uint32_t i = 0; sightings.size() < count; ++i) {
    if (!lacks_row(locations[i])) continue;
    sightings.push_back({.id = ids[i],
                         .shard = locations[i].shard,
                         .position = i,
                         .before = locations[i].state.sightings(),
                         .added = added});
  }
  return sightings;
}

std::vector<Sighting> SightingsOf(std::span<const int64_t> ids, const ShardArray& shards,
                                  ThreadPool* pool, uint32_t added) {
  const auto locations = std::make_unique_for_overwrite<ShardArray::Location[]>(ids.size());
  shards.Locate(ids, locations.get(), pool);
  return SightingsOf(ids, locations.get(), added);
}

Admission::~Admission() {
  for (const Part& part : parts_) {
    for (const Sighting& sighting : part.sightings.first(part.reserved)) {
      shards_[sighting.shard]->Cancel(sighting);
    }
    // A shard that was created for this change goes with it.
    for (const Sighting& sighting : part.sightings) {
      const TableShard* shard = shards_[sighting.shard];
      if (shard != nullptr && shard->sequence() == 0 && shard->rows() + shard->candidates() == 0) {
        shards_.Drop(sighting.shard);
      }
    }
  }
}

absl::Status Admission::CheckRoom(const ShardArray& shards, std::span<const Sighting> sightings) {
  const TableContext& context = shards.context();
  if (!shards.MayRefuse(std::ssize(sightings))) return absl::OkStatus();
  const auto is_due = [&](const Sighting& sighting) {
    return sighting.before + sighting.added >= context.admit_after;
  };
  std::array<int64_t, kShards> added{};
  for (const Sighting& sighting : sightings) added[sighting.shard] += is_due(sighting);
  if (context.promised.count() > 0) {
    absl::flat_hash_set<int64_t> counted;
    for (const Sighting& sighting : sightings) counted.insert(sighting.id);
    for (const int64_t id : context.promised.Ids()) {
      // The caller has locked the shards that it adds to, and perhaps no others.
      const int number = ShardOf(id);
      if (added[number] == 0 || !counted.insert(id).second) continue;
      const IndexEntry* entry =
          shards[number] != nullptr ? shards[number]->index().Find(id) : nullptr;
      added[number] += entry == nullptr || !entry->state.is_row();
    }
  }
  for (const Sighting& sighting : sightings) {
    const TableShard* shard = shards[sighting.shard];
    const int64_t rows = (shard != nullptr ? shard->rows() : 0) + added[sighting.shard];
    if (rows <= context.row_limit || !is_due(sighting)) continue;
    return ResourceExhausted("the table is full: max_bytes of ",
                             FormatBytes(context.options.max_bytes), " gives each of its ", kShards,
                             " shards ", context.row_limit.load(), " rows, and id ", sighting.id,
                             " needs one more; raise max_bytes or set when_full to evict");
  }
  return absl::OkStatus();
}

absl::Status Admission::Reserve(std::vector<Sighting> sightings, uint64_t steps, ThreadPool& pool) {
  if (sightings.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(CheckRoom(shards_, sightings));
  if (!MemoryBudget::Spending::current().promised) RETURN_IF_ERROR(CheckMemory(shards_, sightings));
  shards_.context().SetGrowingInBulk(sightings.size() >= kBulkSightings);
  sightings_ = std::move(sightings);
  if (sightings_.size() < kSightingGrain) {
    parts_.push_back({sightings_});
  } else {
    GroupByShard(std::min<size_t>(sightings_.size() / kSightingGrain, pool.size() + 1));
  }
  return RunTasks(&pool, std::ssize(parts_),
                  [&](int64_t part) { return ReservePart(parts_[part], steps); });
}

// It pays on one thread too, because a shard's new rows are then written one after another.
void Admission::GroupByShard(size_t count) {
  std::array<size_t, kShards + 1> next{};
  for (const Sighting& sighting : sightings_) ++next[sighting.shard + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::vector<Sighting> sorted(sightings_.size());
  for (size_t part = 0; part < count; ++part) {
    const size_t begin = next[part * kShards / count];
    parts_.push_back(
        {std::span(sorted).subspan(begin, next[(part + 1) * kShards / count] - begin)});
  }
  for (const Sighting& sighting : sightings_) sorted[next[sighting.shard]++] = sighting;
  sightings_ = std::move(sorted);
}

absl::Status Admission::ReservePart(Part& part, uint64_t steps) {
  const std::span<Sighting> sightings = part.sightings;
  for (size_t ahead = 0; ahead < sightings.size() + kSightingsAhead; ++ahead) {
    if (ahead < sightings.size()) {
      const Sighting& coming = sightings[ahead];
      if (shards_[coming.shard] == nullptr) RETURN_IF_ERROR(shards_.Create(coming.shard));
      shards_[coming.shard]->index().Prefetch(coming.id);
    }
    if (ahead < kSightingsAhead) continue;
    Sighting& sighting = sightings[ahead - kSightingsAhead];
    absl::Status status = shards_[sighting.shard]->Reserve(sighting, steps);
    shards_.UpdateRoute(sighting.shard);
    if (!status.ok()) return status;
    ++part.reserved;
  }
  return absl::OkStatus();
}

void Admission::Commit(ThreadPool& pool) {
  if (parts_.empty()) return;
  pool.ParallelFor(std::ssize(parts_), 1,
                   [this](int64_t part, int64_t) { CommitPart(parts_[part]); });
  parts_.clear();
}

void Admission::CommitPart(const Part& part) {
  const std::span<const Sighting> sightings = part.sightings;
  const int64_t stride = shards_.context().stride;
  int64_t added = 0;
  int64_t most_in_a_shard = 0;
  for (size_t i = 0; i < sightings.size(); ++i) {
    if (i + kSightingsAhead < sightings.size()) {
      const Sighting& coming = sightings[i + kSightingsAhead];
      if (coming.after.is_row())
        PrefetchForWriting(shards_.Row({coming.shard, coming.after}), stride);
    }
    TableShard& shard = *shards_[sightings[i].shard];
    shard.Commit(sightings[i]);
    added += sightings[i].after.is_row() ? 1 : 0;
    most_in_a_shard = std::max(most_in_a_shard, shard.rows());
  }
  shards_.CountNewRows(added, most_in_a_shard);
}

}  // namespace sluice::params
