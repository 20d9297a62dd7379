#include "params/shard_array.h"

#include <algorithm>
#include <vector>

#include "core/status.h"
#include "params/sum.h"

namespace sluice::params {
namespace {

// How many index entries are worth handing to another thread to scan.
constexpr int64_t kScanGrain = 1 << 15;
constexpr size_t kPieceBytes = 4 * kMiB;
// A shard's object with its first lists of pages, and their copies while a snapshot exists.
constexpr size_t kShardBookkeepingBytes = 2 * (sizeof(TableShard) + 128);

}  // namespace

ShardArray::ShardArray(std::shared_ptr<TableContext> context)
    : context_(std::move(context)), routes_(kShards) {}

ShardArray::ShardArray(const ShardArray& other)
    : context_(other.context_), shards_(other.shards_), is_snapshot_(true), rows_(other.rows()) {
  ++context_->snapshots;
}

ShardArray::~ShardArray() {
  shards_ = {};
  if (is_snapshot_) --context_->snapshots;
}

absl::Status ShardArray::Create(int number) {
  if (!charged_[number]) RETURN_IF_ERROR(context_->metadata.Charge(kShardBookkeepingBytes));
  charged_[number] = true;
  const std::pmr::polymorphic_allocator<TableShard> allocator(&context_->metadata);
  auto shard = std::allocate_shared<TableShard>(allocator, number, *context_);
  RETURN_IF_ERROR(shard->Init());
  shards_[number] = std::move(shard);
  UpdateRoute(number);
  return absl::OkStatus();
}

void ShardArray::Drop(int number) {
  if (shards_[number] == nullptr) return;
  if (shards_[number]->has_log()) SpoilLogs();
  rows_ -= shards_[number]->rows();
  shards_[number].reset();
  UpdateRoute(number);
}

void ShardArray::UpdateRoute(size_t number) {
  const TableShard* shard = shards_[number].get();
  routes_[number] =
      shard != nullptr ? Route{shard->index().view(), shard->store().pages()} : Route();
}

void ShardArray::Find(std::span<const int64_t> ids, IndexEntry** entries, uint8_t* shards) const {
  std::array<IdIndex::Probe, kRowBatch> probes;
  const Route* routes = routes_.data();
  const uint64_t multiplier = context_->hash_multiplier;
  for (size_t i = 0; i < ids.size(); ++i) {
    const int64_t id = ids[i];
    const size_t number = ShardOf(id);
    probes[i] = routes[number].index.StartProbe(IdIndex::Hash(id, multiplier), i);
    shards[i] = number;
  }
  IdIndex::Find(std::span(probes).first(ids.size()), ids.data(), entries);
}

bool ShardArray::Locate(std::span<const int64_t> ids, Location* out, ThreadPool* pool) const {
  std::atomic<bool> all_have_rows = true;
  ForRowBatches(pool, std::ssize(ids), 1, [&](int64_t begin, int64_t end) {
    std::array<IndexEntry*, kRowBatch> entries;
    std::array<uint8_t, kRowBatch> shards;
    Find(ids.subspan(begin, end - begin), entries.data(), shards.data());
    bool have_rows = true;
    for (int64_t i = 0; i < end - begin; ++i) {
      out[begin + i] = {shards[i], entries[i] != nullptr ? entries[i]->state : IdState()};
      have_rows &= out[begin + i].state.is_row();
    }
    if (!have_rows) all_have_rows = false;
  });
  return all_have_rows;
}

void ShardArray::Unshare(size_t number) {
  std::shared_ptr<TableShard>& shard = shards_[number];
  if (shard.use_count() > 1) {
    const std::pmr::polymorphic_allocator<TableShard> allocator(&context_->metadata);
    shard = std::allocate_shared<TableShard>(allocator, *shard);
    UpdateRoute(number);
  } else {
    // use_count() is a relaxed load. Taking and dropping a reference orders the caller's writes
    // after the reads of the snapshot that dropped its own last.
    std::shared_ptr<TableShard>(shard).reset();
  }
}

absl::Status ShardArray::MakeWritable(const ShardSet& shards, bool indexes) {
  if (context_->snapshots == 0) return absl::OkStatus();
  absl::Status status;
  shards.ForEach([&](size_t number) {
    if (!status.ok() || shards_[number] == nullptr) return;
    Unshare(number);
    if (indexes || context_->tracks_use) status = shards_[number]->MakeIndexWritable();
  });
  return status;
}

void ShardArray::MarkUsed(std::span<const int64_t> ids, uint64_t steps, ThreadPool& pool) {
  if (!context_->tracks_use) return;
  ForRowBatches(&pool, std::ssize(ids), 1, [&](int64_t begin, int64_t end) {
    std::array<IndexEntry*, kRowBatch> entries;
    std::array<uint8_t, kRowBatch> shards;
    Find(ids.subspan(begin, end - begin), entries.data(), shards.data());
    const auto now = static_cast<uint32_t>(steps);
    for (int64_t i = 0; i < end - begin; ++i) {
      IndexEntry* entry = entries[i];
      if (entry == nullptr) continue;
      // Two threads may mark one entry, if its id repeats.
      std::atomic_ref(entry->last_used).store(now, std::memory_order_relaxed);
      if (entry->state.is_row()) shards_[shards[i]]->MarkChanged(entry->state.slot());
    }
  });
}

void ShardArray::MarkChanged(std::span<const Location> locations, ThreadPool& pool) {
  if (!logs_are_whole_) return;
  ForRowBatches(&pool, std::ssize(locations), 1, [&](int64_t begin, int64_t end) {
    for (const Location& location : locations.subspan(begin, end - begin)) {
      if (location.state.is_row()) shards_[location.shard]->MarkChanged(location.state.slot());
    }
  });
}

void ShardArray::Remove(std::span<const int64_t> ids) {
  for (const int64_t id : ids) {
    TableShard* shard = shards_[ShardOf(id)].get();
    const IndexEntry* found = shard != nullptr ? shard->index().Find(id) : nullptr;
    if (found == nullptr) continue;
    const IndexEntry entry = *found;
    shard->Remove(entry);
    rows_ -= entry.state.is_row() ? 1 : 0;
  }
}

void ShardArray::CountCommit(const ShardSet& shards) {
  shards.ForEach([&](size_t number) {
    if (shards_[number] != nullptr) shards_[number]->CountCommit();
  });
}

void ShardArray::KeepSightings() {
  for (size_t number = 0; number < kShards; ++number) {
    if (shards_[number] == nullptr || !shards_[number]->has_open_sightings()) continue;
    Unshare(number);
    shards_[number]->KeepSightings();
    shards_[number]->CountCommit();
  }
}

void ShardArray::EndStep(uint64_t steps, ThreadPool& pool) {
  if (context_->options.admit_after > 1) {
    for (const auto& shard : shards_) {
      if (shard != nullptr && shard->has_open_sightings()) shard->KeepSightings();
    }
  }
  if (context_->options.evict_after_idle_steps == 0 && context_->options.max_bytes == 0) return;
  std::array<TableShard*, kShards> due;
  int64_t count = 0;
  int64_t entries = 0;
  for (const auto& shard : shards_) {
    if (shard == nullptr || !shard->NeedsEviction(steps)) continue;
    due[count++] = shard.get();
    entries += shard->rows() + shard->candidates();
  }
  const int64_t grain = count * kScanGrain / (entries + 1) + 1;
  pool.ParallelFor(count, grain, [&](int64_t begin, int64_t end) {
    int64_t evicted = 0;
    for (TableShard* shard : std::span(due).subspan(begin, end - begin)) {
      const int64_t before = shard->rows();
      shard->Evict(steps);
      evicted += before - shard->rows();
    }
    rows_ -= evicted;
  });
  if (count == 0 || !context_->refuses_when_full) return;
  int64_t most = 0;
  for (const auto& shard : shards_) most = std::max(most, shard != nullptr ? shard->rows() : 0);
  most_rows_in_a_shard_ = most;
}

std::optional<ShardArray::ChangeLogs> ShardArray::RestartLogs() {
  bool whole = logs_are_whole_.exchange(true);
  ChangeLogs logs;
  for (size_t number = 0; number < kShards; ++number) {
    if (shards_[number] != nullptr) logs[number] = shards_[number]->RestartLog();
    whole &= logs[number] == nullptr || logs[number]->complete();
  }
  return whole ? std::optional(std::move(logs)) : std::nullopt;
}

absl::StatusOr<ShardImage> ShardArray::Export(int number, const TableOptions& options,
                                              uint64_t steps) const {
  const TableShard* shard = shards_[number].get();
  if (shard == nullptr) return ShardImage::Allocate(0, 0, context_->stride);
  std::vector<IndexEntry> entries;
  shard->index().ForEach([&](const IndexEntry& entry) { entries.push_back(entry); });
  return shard->Export(entries, options, steps);
}

absl::Status ShardArray::ExportPieces(int number, const TableOptions& options, uint64_t steps,
                                      absl::FunctionRef<bool(const IndexEntry&)> wanted,
                                      ShardSink sink) const {
  const TableShard* shard = shards_[number].get();
  if (shard == nullptr) return absl::OkStatus();
  const size_t most_entries = kPieceBytes / (stride_ * sizeof(float) + 2 * sizeof(IndexEntry)) + 1;
  std::vector<IndexEntry> entries;
  absl::Status status;
  const auto pass_on = [&] {
    absl::StatusOr<ShardImage> piece = shard->Export(entries, options, steps);
    status = !piece.ok() || piece->empty() ? piece.status() : sink(*std::move(piece));
    entries.clear();
  };
  shard->index().ForEach([&](const IndexEntry& entry) {
    if (!status.ok() || !wanted(entry)) return;
    entries.push_back(entry);
    if (entries.size() == most_entries) pass_on();
  });
  if (!entries.empty()) pass_on();
  return status;
}

absl::Status ShardArray::Import(int number, const ShardImage& image, uint64_t steps) {
  RETURN_IF_ERROR(image.Check(context_->options));
  if (image.empty() && image.sequence == 0) return absl::OkStatus();
  SpoilLogs();
  context_->SetGrowingInBulk(true);
  if (shards_[number] == nullptr) RETURN_IF_ERROR(Create(number));
  Unshare(number);
  TableShard& shard = *shards_[number];
  const int64_t before = shard.rows();
  absl::Status status = shard.Import(image, steps);
  UpdateRoute(number);
  CountNewRows(shard.rows() - before, shard.rows());
  return status;
}

void ShardArray::CountNewRows(int64_t added, int64_t most_in_a_shard) {
  rows_ += added;
  int64_t most = most_rows_in_a_shard_;
  while (most < most_in_a_shard &&
         !most_rows_in_a_shard_.compare_exchange_weak(most, most_in_a_shard)) {
  }
}

}  // namespace sluice::params
