#include "params/table_snapshot.h"

namespace sluice {
namespace {

constexpr uint64_t kSavedBytesOfCandidate = ShardImage::kNumbersOfCandidate * sizeof(int64_t);

uint64_t SavedBytesOfRow(const TableOptions& options) {
  return sizeof(int64_t) + sizeof(int32_t) + params::StrideOf(options) * sizeof(float);
}

}  // namespace

// A candidate has no slot to mark, but it changes only when it is used.
bool TableSnapshot::HasChanged(int shard, const params::IndexEntry& entry) const {
  const params::ChangeLog* log = changes_->logs[shard].get();
  if (log == nullptr) return true;
  if (entry.state.is_row()) return log->HasChanged(entry.state.slot());
  return static_cast<uint32_t>(steps_) - entry.last_used <= steps_ - changes_->since_steps;
}

absl::Status TableSnapshot::ReadPieces(int shard, bool changes_only, ShardSink sink) const {
  const auto wanted = [&](const params::IndexEntry& entry) {
    return !changes_only || HasChanged(shard, entry);
  };
  return shards_.ExportPieces(shard, options_, steps_, wanted, sink);
}

std::span<const int64_t> TableSnapshot::RemovedIds(int shard) const {
  if (!changes_ || changes_->logs[shard] == nullptr) return {};
  return changes_->logs[shard]->removed();
}

uint64_t TableSnapshot::BytesOfAll() const {
  uint64_t bytes = rows() * SavedBytesOfRow(options_);
  for (int number = 0; number < kShards; ++number) {
    if (shards_[number] != nullptr) bytes += shards_[number]->candidates() * kSavedBytesOfCandidate;
  }
  return bytes;
}

// An id that has left counts as a row, since a restore still reads that row and then drops it.
uint64_t TableSnapshot::BytesOfChanges() const {
  uint64_t rows = 0;
  uint64_t candidates = 0;
  for (int number = 0; number < kShards; ++number) {
    const params::TableShard* shard = shards_[number];
    if (shard == nullptr) continue;
    const params::ChangeLog* log = changes_->logs[number].get();
    rows += log != nullptr ? log->CountChanged(shard->store().slots()) + log->removed().size()
                           : shard->rows();
    if (shard->candidates() == 0) continue;
    shard->index().ForEach([&](const params::IndexEntry& entry) {
      candidates += !entry.state.is_row() && HasChanged(number, entry) ? 1 : 0;
    });
  }
  return rows * SavedBytesOfRow(options_) + candidates * kSavedBytesOfCandidate;
}

}  // namespace sluice
