#include "params/table_shard.h"

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/kernels.h"
#include "params/sum.h"

namespace sluice::params {
namespace {

uint32_t IdleSteps(const IndexEntry& entry, uint64_t steps) {
  return static_cast<uint32_t>(steps) - entry.last_used;
}

}  // namespace

TableShard::TableShard(int number, TableContext& context)
    : index_(number, context.hash_multiplier, context.index_pages, context.metadata),
      store_(context.stride, context.row_pages, context.metadata),
      context_(context),
      number_(number),
      open_sightings_(&context.metadata) {}

TableShard::TableShard(const TableShard& other)
    : sequence_(other.sequence_),
      index_(other.index_),
      store_(other.store_),
      context_(other.context_),
      number_(other.number_),
      rows_(other.rows_),
      candidates_(other.candidates_),
      open_sightings_(other.open_sightings_, other.open_sightings_.get_allocator()),
      log_(other.log_) {}

absl::Status TableShard::Reserve(Sighting& sighting, uint64_t steps) {
  const uint32_t total = sighting.before + sighting.added;
  sighting.after = IdState::Candidate(total);
  if (total >= context_.options.admit_after) {
    uint32_t slot = 0;
    RETURN_IF_ERROR(store_.Allocate(slot));
    sighting.after = IdState::Row(slot);
  }
  absl::Status status =
      sighting.before > 0
          ? index_.MakeWritable()
          : index_.Insert({sighting.id, sighting.after, static_cast<uint32_t>(steps)});
  if (status.ok() && sighting.before > 0) index_.Find(sighting.id)->state = sighting.after;
  if (!status.ok() && sighting.after.is_row()) store_.Free(sighting.after.slot());
  return status;
}

void TableShard::Commit(const Sighting& sighting) {
  if (sighting.before > 0) --candidates_;
  if (!sighting.after.is_row()) {
    ++candidates_;
    open_sightings_[sighting.id] += sighting.added;
    return;
  }
  ++rows_;
  float* row = Row(sighting.after.slot());
  InitialRow(context_.options, sighting.id, row);
  std::fill(row + context_.width, row + context_.stride, context_.initial_state);
  MarkChanged(sighting.after.slot());
}

void TableShard::Cancel(const Sighting& sighting) {
  if (sighting.after.is_row()) store_.Free(sighting.after.slot());
  if (sighting.before > 0) {
    index_.Find(sighting.id)->state = IdState::Candidate(sighting.before);
  } else {
    index_.Erase(sighting.id);
  }
}

void TableShard::ListOpenSightings(std::vector<std::vector<int64_t>>& lookups) const {
  for (const auto& [id, count] : open_sightings_) {
    lookups.resize(std::max<size_t>(lookups.size(), count));
    for (uint32_t i = 0; i < count; ++i) lookups[i].push_back(id);
  }
}

void TableShard::Evict(uint64_t steps) {
  if (IsIdleScanDue(steps)) EvictIdle(steps);
  if (context_.evicts_when_full && rows_ > context_.row_limit) {
    EvictLeastRecent(/*rows=*/true, context_.row_limit, steps);
  }
  if (candidates_ > context_.candidate_limit) {
    EvictLeastRecent(/*rows=*/false, context_.candidate_limit, steps);
  }
}

void TableShard::EvictIdle(uint64_t steps) {
  const int64_t limit = context_.options.evict_after_idle_steps;
  std::vector<IndexEntry> idle;
  index_.ForEach([&](const IndexEntry& entry) {
    // The step of the last use is not an idle one.
    if (IdleSteps(entry, steps) > limit) idle.push_back(entry);
  });
  for (const IndexEntry& entry : idle) Remove(entry);
}

// Goes a sixteenth below the limit, which spares the next steps the scan.
void TableShard::EvictLeastRecent(bool rows, int64_t limit, uint64_t steps) {
  std::vector<IndexEntry> entries;
  entries.reserve(rows ? rows_ : candidates_);
  index_.ForEach([&](const IndexEntry& entry) {
    if (entry.state.is_row() == rows) entries.push_back(entry);
  });
  const auto more_recent = [steps](const IndexEntry& a, const IndexEntry& b) {
    return std::tuple(IdleSteps(a, steps), Mix(a.id)) < std::tuple(IdleSteps(b, steps), Mix(b.id));
  };
  const auto cut = entries.begin() + (limit - limit / 16);
  std::nth_element(entries.begin(), cut, entries.end(), more_recent);
  for (const IndexEntry& entry : std::span(cut, entries.end())) Remove(entry);
}

void TableShard::Remove(const IndexEntry& entry) {
  if (entry.state.is_row()) store_.Free(entry.state.slot());
  --(entry.state.is_row() ? rows_ : candidates_);
  if (log_ != nullptr) log_->AddRemoved(entry.id);
  if (has_open_sightings()) open_sightings_.erase(entry.id);
  index_.Erase(entry.id);
}

std::shared_ptr<const ChangeLog> TableShard::RestartLog() {
  return std::exchange(log_, std::make_shared<ChangeLog>(store_.slots(), context_.metadata));
}

absl::StatusOr<ShardImage> TableShard::Export(std::span<const IndexEntry> entries,
                                              const TableOptions& options, uint64_t steps) const {
  const int64_t rows = std::count_if(entries.begin(), entries.end(),
                                     [](const IndexEntry& entry) { return entry.state.is_row(); });
  ASSIGN_OR_RETURN(ShardImage image,
                   ShardImage::Allocate(rows, std::ssize(entries) - rows, context_.stride));
  image.sequence = sequence_;
  std::vector<const float*> sources;
  sources.reserve(rows);
  const bool tracks_use = TracksUse(options);
  int64_t* const ids = image.ids.span<int64_t>().data();
  uint32_t* const idle_of_rows = image.idle.span<uint32_t>().data();
  int64_t* candidate = image.candidates.span<int64_t>().data();
  int64_t listed = 0;
  for (const IndexEntry& entry : entries) {
    const uint32_t idle = tracks_use ? IdleSteps(entry, steps) : 0;
    if (entry.state.is_row()) {
      ids[sources.size()] = entry.id;
      idle_of_rows[sources.size()] = idle;
      sources.push_back(Row(entry.state.slot()));
      continue;
    }
    const auto open = open_sightings_.find(entry.id);
    // More than that were counted only if admit_after has been lowered since.
    const int64_t sightings = std::min<int64_t>(
        entry.state.sightings() - (open != open_sightings_.end() ? open->second : 0),
        options.admit_after - 1);
    if (sightings == 0) continue;
    *candidate++ = entry.id;
    *candidate++ = sightings;
    *candidate++ = idle;
    ++listed;
  }
  image.candidates = SliceRows(image.candidates, 0, listed);
  GatherRows(sources, context_.stride, image.rows.span<float>().data());
  return image;
}

absl::Status TableShard::CheckImportedId(int64_t id) const {
  if (ShardOf(id) != number_) return InvalidArgument("id ", id, " is not in shard ", number_);
  if (index_.Find(id) != nullptr) return InvalidArgument("id ", id, " is restored twice");
  return absl::OkStatus();
}

absl::Status TableShard::Import(const ShardImage& image, uint64_t steps) {
  const auto now = static_cast<uint32_t>(steps);
  const auto ids = image.ids.span<const int64_t>();
  const float* row = image.rows.span<float>().data();
  for (size_t i = 0; i < ids.size(); ++i, row += context_.stride) {
    RETURN_IF_ERROR(CheckImportedId(ids[i]));
    uint32_t slot = 0;
    RETURN_IF_ERROR(store_.Allocate(slot));
    std::copy_n(row, context_.stride, Row(slot));
    RETURN_IF_ERROR(
        index_.Insert({ids[i], IdState::Row(slot), now - image.idle.span<uint32_t>()[i]}));
    ++rows_;
  }
  for (auto rest = image.candidates.span<const int64_t>(); !rest.empty(); rest = rest.subspan(3)) {
    const int64_t id = rest[0];
    const int64_t sightings = rest[1];
    if (sightings < 1 || sightings >= context_.options.admit_after) {
      return InvalidArgument("id ", id, " cannot have ", sightings, " sightings");
    }
    RETURN_IF_ERROR(CheckImportedId(id));
    RETURN_IF_ERROR(
        index_.Insert({id, IdState::Candidate(sightings), now - static_cast<uint32_t>(rest[2])}));
    ++candidates_;
  }
  sequence_ = std::max(sequence_, image.sequence);
  return absl::OkStatus();
}

}  // namespace sluice::params
