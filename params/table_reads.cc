#include "params/table_reads.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/sum.h"

namespace sluice::params {
namespace {

using FoundRow = std::pair<int64_t, const float*>;

// More rows than this of one table have left the cache by the time that they are sent.
constexpr size_t kCachedRowBytes = 6 * kMiB;

// Takes rows as they are found, up to a number that is fixed beforehand.
class RowCollector {
 public:
  static absl::StatusOr<RowCollector> Create(const TableContext& context, int64_t most_rows,
                                             uint32_t array = 0) {
    RowCollector rows;
    rows.offset_ = context.OffsetOf(array);
    rows.height_ = context.height;
    ASSIGN_OR_RETURN(rows.ids_, AllocateIn(context.budget, DType::kInt64, {most_rows}));
    ASSIGN_OR_RETURN(rows.values_, AllocateIn(context.budget, DType::kFloat32,
                                              {most_rows, context.WidthOf(array)}));
    return rows;
  }

  size_t room() const { return ids_.numel() - count_; }

  void AppendSorted(std::vector<FoundRow>& found) {
    std::sort(found.begin(), found.end());
    const int64_t width = values_.dims()[1];
    int64_t* ids = ids_.span<int64_t>().data() + count_;
    float* values = values_.span<float>().data() + count_ * width;
    ForRowBatches(nullptr, std::ssize(found), width, [&](int64_t begin, int64_t end) {
      std::array<const float*, kRowBatch> batch;
      for (int64_t i = begin; i < end; ++i) {
        ids[i] = found[i].first;
        batch[i - begin] = found[i].second + offset_;
      }
      GatherRows(std::span(batch).first(end - begin), width, values + begin * width);
    });
    count_ += std::ssize(found);
  }

  absl::StatusOr<SelectedRows> Finish() const {
    return SelectedRows::Wrap(SliceRows(ids_, 0, count_).buffer(), height_,
                              SliceRows(values_, 0, count_));
  }

 private:
  LoDTensor ids_;
  LoDTensor values_;
  int64_t offset_ = 0;
  int64_t height_ = 0;
  int64_t count_ = 0;
};

// Sets `found` to the shard's rows with the `most` lowest ids above `after`. It holds at most twice
// as many meanwhile. Returns whether those are all.
bool FindLowestRows(const TableShard& shard, std::optional<int64_t> after, size_t most,
                    std::vector<FoundRow>& found) {
  std::optional<int64_t> first_left_out;
  const auto keep_lowest = [&] {
    std::nth_element(found.begin(), found.begin() + static_cast<ptrdiff_t>(most), found.end());
    first_left_out = found[most].first;
    found.resize(most);
  };
  found.clear();
  shard.index().ForEach([&](const IndexEntry& entry) {
    if (!entry.state.is_row() || entry.id <= after) return;
    if (first_left_out && entry.id >= *first_left_out) return;
    found.emplace_back(entry.id, shard.Row(entry.state.slot()));
    if (found.size() == 2 * most) keep_lowest();
  });
  if (found.size() > most) keep_lowest();
  return !first_left_out;
}

// Sets rows[i] to the row of ids[i], or to null. Takes up to kRowBatch ids.
void FindBatch(const ShardArray& shards, std::span<const int64_t> ids, const float** rows) {
  std::array<IndexEntry*, kRowBatch> entries;
  std::array<uint8_t, kRowBatch> numbers;
  shards.Find(ids, entries.data(), numbers.data());
  for (size_t i = 0; i < ids.size(); ++i) {
    const bool has_row = entries[i] != nullptr && entries[i]->state.is_row();
    rows[i] = has_row ? shards.Row({numbers[i], entries[i]->state}) : nullptr;
  }
}

}  // namespace

absl::StatusOr<LoDTensor> LookUpRows(const TableState& table, std::span<const int64_t> ids,
                                     ThreadPool& pool, std::vector<int64_t>* absent,
                                     uint64_t& steps) {
  const TableContext& context = table.context();
  const int64_t width = context.width;
  RETURN_IF_ERROR(CheckHeight(ids, context.height));
  ASSIGN_OR_RETURN(LoDTensor out,
                   AllocateIn(context.budget, DType::kFloat32, {std::ssize(ids), width}));
  const bool uncached = out.buffer().size() > kCachedRowBytes;
  std::vector<uint8_t> is_absent(ids.size());
  std::atomic<size_t> absent_count = 0;
  ShardLocks::Guard guard(table.locks, ids);
  steps = table.steps;
  ForRowBatches(&pool, std::ssize(ids), width, [&](int64_t begin, int64_t end) {
    const std::span<const int64_t> batch = ids.subspan(begin, end - begin);
    float* values = &out.span<float>()[begin * width];
    std::array<const float*, kRowBatch> sources;
    FindBatch(table.shards, batch, sources.data());
    size_t missing = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (sources[i] != nullptr) continue;
      InitialRow(context.options, batch[i], values + i * width);
      is_absent[begin + i] = 1;
      ++missing;
    }
    GatherRows(std::span(sources).first(batch.size()), width, values, uncached);
    if (missing > 0) absent_count += missing;
  });
  guard.Unlock();
  if (absent != nullptr) {
    absent->resize(absent_count);
    for (size_t i = 0, listed = 0; listed < absent->size(); listed += is_absent[i++]) {
      (*absent)[listed] = ids[i];
    }
  }
  return out;
}

absl::StatusOr<RowPointers> PointAtRows(const TableState& table, std::span<const int64_t> ids,
                                        ThreadPool& pool, std::vector<int64_t>* absent,
                                        uint64_t& steps) {
  const TableContext& context = table.context();
  RETURN_IF_ERROR(CheckHeight(ids, context.height));
  RowPointers found{.width = context.width};
  ASSIGN_OR_RETURN(found.list, context.budget.Allocate(ids.size() * sizeof(float*)));
  auto* rows = reinterpret_cast<const float**>(found.list.data());
  found.lock = std::make_shared<ShardLocks::Guard>(table.locks, ids);
  steps = table.steps;
  ForRowBatches(&pool, std::ssize(ids), 1, [&](int64_t begin, int64_t end) {
    FindBatch(table.shards, ids.subspan(begin, end - begin), rows + begin);
  });
  const int64_t missing = std::count(rows, rows + ids.size(), nullptr);
  ASSIGN_OR_RETURN(found.copies,
                   AllocateIn(context.budget, DType::kFloat32, {missing, context.width}));
  if (absent != nullptr) absent->resize(missing);
  for (int64_t i = 0, listed = 0; listed < missing; ++i) {
    if (rows[i] != nullptr) continue;
    float* first_value = found.copies.span<float>().data() + listed * context.width;
    InitialRow(context.options, ids[i], first_value);
    rows[i] = first_value;
    if (absent != nullptr) (*absent)[listed] = ids[i];
    ++listed;
  }
  return found;
}

absl::StatusOr<LoDTensor> FindRows(const TableState& table, std::span<const int64_t> ids) {
  ASSIGN_OR_RETURN(LoDTensor found,
                   AllocateIn(table.context().budget, DType::kBool, {std::ssize(ids)}));
  uint8_t* const has_row = found.span<uint8_t>().data();
  const ShardLocks::Guard guard(table.locks, ids);
  ForRowBatches(nullptr, std::ssize(ids), 1, [&](int64_t begin, int64_t end) {
    std::array<ShardArray::Location, kRowBatch> locations;
    table.shards.Locate(ids.subspan(begin, end - begin), locations.data(), nullptr);
    for (int64_t i = begin; i < end; ++i) has_row[i] = locations[i - begin].state.is_row() ? 1 : 0;
  });
  return found;
}

absl::StatusOr<SelectedRows> ReadAllRows(const TableState& table, uint64_t& steps) {
  const ShardLocks::Guard guard(table.locks, ShardLocks::Mode::kShared, ShardSet::All());
  steps = table.steps;
  const int64_t count = table.shards.rows();
  ASSIGN_OR_RETURN(const MemoryBudget::Lease sorting,
                   table.context().budget.Hold(count * sizeof(FoundRow)));
  ASSIGN_OR_RETURN(RowCollector rows, RowCollector::Create(table.context(), count));
  std::vector<FoundRow> found;
  found.reserve(count);
  for (int number = 0; number < kShards; ++number) {
    const TableShard* shard = table.shards[number];
    if (shard == nullptr) continue;
    shard->index().ForEach([&](const IndexEntry& entry) {
      if (entry.state.is_row()) found.emplace_back(entry.id, shard->Row(entry.state.slot()));
    });
  }
  rows.AppendSorted(found);
  return rows.Finish();
}

absl::StatusOr<SelectedRows> ScanRows(const TableState& table, ScanPosition& position,
                                      uint64_t most_bytes, uint32_t array) {
  const TableContext& context = table.context();
  RETURN_IF_ERROR(context.CheckArray(array));
  const uint64_t row_bytes = sizeof(int64_t) + context.width * sizeof(float) + 2 * sizeof(FoundRow);
  // A full server answers in smaller batches.
  const int64_t fitting = std::min(most_bytes, context.budget.free() / 4) / row_bytes;
  const int64_t most_rows = std::clamp<int64_t>(fitting, 1, table.shards.rows() + 1);
  ASSIGN_OR_RETURN(const MemoryBudget::Lease sorting,
                   context.budget.Hold(2 * most_rows * sizeof(FoundRow)));
  ASSIGN_OR_RETURN(RowCollector rows, RowCollector::Create(context, most_rows, array));
  std::vector<FoundRow> found;
  found.reserve(2 * most_rows);
  while (!position.done() && rows.room() > 0) {
    const ShardLocks::Guard guard(table.locks, ShardLocks::Mode::kShared,
                                  ShardSet::Only(position.shard));
    const TableShard* shard = table.shards[position.shard];
    // Each batch that takes a part of a shard has to go through all of its index.
    if (shard != nullptr && shard->rows() > rows.room() && rows.room() < most_rows / 2) break;
    const bool whole =
        shard == nullptr || FindLowestRows(*shard, position.after, rows.room(), found);
    if (shard != nullptr) rows.AppendSorted(found);
    position =
        whole ? ScanPosition{position.shard + 1} : ScanPosition{position.shard, found.back().first};
  }
  return rows.Finish();
}

}  // namespace sluice::params
