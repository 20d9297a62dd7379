#include "params/table.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <shared_mutex>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/sum.h"
#include "params/table_store.h"

namespace sluice {
namespace params {
namespace {

class FrozenTable final : public TableSnapshot {
 public:
  explicit FrozenTable(TableData data) : data_(std::move(data)) {}

  const TableOptions& options() const override { return data_.options; }
  uint64_t steps() const override { return data_.steps; }
  absl::StatusOr<ShardImage> ReadShard(int shard) const override { return data_.ReadShard(shard); }

 private:
  const TableData data_;
};

// A reader-writer lock where a waiting writer holds new readers back. glibc's own lets a stream of
// lookups starve a step.
class TurnLock {
 public:
  std::shared_lock<std::shared_mutex> Read() const {
    const std::lock_guard turn(turn_);
    return std::shared_lock(mutex_);
  }
  std::unique_lock<std::shared_mutex> Write() {
    const std::lock_guard turn(turn_);
    return std::unique_lock(mutex_);
  }

 private:
  mutable std::mutex turn_;
  mutable std::shared_mutex mutex_;
};

// Requires at most kRowBatch ids.
void FindHoldings(const TableData& data, std::span<const int64_t> ids, Holding* out) {
  std::array<IndexEntry*, kRowBatch> entries;
  data.index.Find(ids, entries.data());
  for (size_t i = 0; i < ids.size(); ++i) out[i] = entries[i] ? entries[i]->holding : Holding();
}

std::vector<int64_t> IdsWithoutRows(std::span<const int64_t> ids,
                                    std::span<const Holding> holdings) {
  std::vector<int64_t> absent;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (!holdings[i].is_row()) absent.push_back(ids[i]);
  }
  return absent;
}

class PagedTable final : public Table {
 public:
  PagedTable(const TableOptions& options, uint64_t steps, MemoryBudget budget)
      : width_(options.width),
        height_(options.height),
        admits_at_once_(options.admit_after == 1),
        budget_(std::move(budget)),
        store_(options, steps, budget_) {}

  absl::Status Init() { return store_.Init(); }

  absl::Status CheckOn(const Variable& gradient, ThreadPool*) const override {
    const auto* sparse = std::get_if<SelectedRows>(&gradient);
    if (sparse == nullptr) {
      return InvalidArgument("a table takes its gradient as selected_rows, not as ",
                             NameOf(KindOf(gradient)));
    }
    const std::span<const int64_t> ids = sparse->rows();
    RETURN_IF_ERROR(CheckHeight(ids, height_));
    RETURN_IF_ERROR(CheckSparse(*sparse, width_));
    const auto lock = lock_.Read();
    if (!admits_at_once_ || !store_.MayRefuse(std::ssize(ids))) return absl::OkStatus();
    ASSIGN_OR_RETURN(const DistinctIds distinct, Distinct({&ids, 1}, budget_));
    return store_.CheckRoom(distinct.ids.span<const int64_t>());
  }

  absl::Status Apply(std::span<const Gradient> gradients, ThreadPool& pool) override {
    ASSIGN_OR_RETURN(const MergedRows merged, MergeRows(gradients, width_, budget_, pool));
    const auto lock = lock_.Write();
    return Step(RuleFor(data().options.optimizer, data().steps + 1), merged, pool);
  }

  absl::Status Add(std::span<const Gradient> deltas, ThreadPool& pool) override {
    ASSIGN_OR_RETURN(const MergedRows merged, MergeRows(deltas, width_, budget_, pool));
    const auto lock = lock_.Write();
    return Step(kAddRule, merged, pool);
  }

  absl::StatusOr<LoDTensor> Lookup(std::span<const int64_t> ids, bool training,
                                   ThreadPool& pool) override {
    RETURN_IF_ERROR(CheckHeight(ids, height_));
    ASSIGN_OR_RETURN(LoDTensor out,
                     AllocateIn(budget_, DType::kFloat32, {std::ssize(ids), width_}));
    ASSIGN_OR_RETURN(const LoDTensor found, AllocateIn(budget_, DType::kInt32, {std::ssize(ids)}));
    const std::span<Holding> holdings = found.span<Holding>();
    bool tracks_use = false;
    {
      const auto lock = lock_.Read();
      tracks_use = data().tracks_use();
      ForRowBatches(pool, std::ssize(ids), width_, [&](int64_t begin, int64_t end) {
        ReadBatch(ids.subspan(begin, end - begin), &holdings[begin],
                  &out.span<float>()[begin * width_]);
      });
    }
    if (!training) return out;
    const std::vector<int64_t> absent = IdsWithoutRows(ids, holdings);
    if (tracks_use || !absent.empty()) RETURN_IF_ERROR(RecordUse(ids, absent));
    return out;
  }

  absl::Status Assign(const SelectedRows& rows, ThreadPool& pool) override {
    RETURN_IF_ERROR(Check(rows));
    ASSIGN_OR_RETURN(const MergedRows merged,
                     MergeRows(std::array{Gradient{rows}}, width_, budget_, pool));
    const auto ids = merged.ids.span<const int64_t>();
    if (ids.size() != rows.rows().size()) return InvalidArgument("a row is assigned twice");
    std::vector<Holding> holdings(ids.size());
    const auto lock = lock_.Write();
    RETURN_IF_ERROR(Prepare(ids, holdings, pool));
    for (size_t i = 0; i < ids.size(); ++i) {
      if (!holdings[i].is_row()) continue;
      std::copy_n(&merged.values.span<float>()[i * width_], width_, data().Row(holdings[i].slot()));
    }
    store_.MarkUsed(ids);
    return absl::OkStatus();
  }

  absl::StatusOr<SelectedRows> ReadAll() override {
    const auto lock = lock_.Read();
    std::vector<std::pair<int64_t, const float*>> sorted;
    data().index.ForEach(ShardSet().set(), [&](const IndexEntry& entry) {
      if (entry.holding.is_row()) sorted.emplace_back(entry.id, data().Row(entry.holding.slot()));
    });
    ASSIGN_OR_RETURN(LoDTensor values,
                     AllocateIn(budget_, DType::kFloat32, {std::ssize(sorted), width_}));
    std::sort(sorted.begin(), sorted.end());
    std::vector<int64_t> ids(sorted.size());
    for (size_t i = 0; i < sorted.size(); ++i) {
      ids[i] = sorted[i].first;
      std::copy_n(sorted[i].second, width_, &values.span<float>()[i * width_]);
    }
    return SelectedRows::Create(std::move(ids), height_, std::move(values));
  }

  void KeepSightings() override {
    const auto lock = lock_.Write();
    store_.KeepSightings();
  }

  std::unique_ptr<TableSnapshot> Snapshot() const override {
    const auto lock = lock_.Read();
    return std::make_unique<FrozenTable>(data());
  }

  absl::Status RestoreShard(const ShardImage& image) override {
    const auto lock = lock_.Write();
    return store_.RestoreShard(image);
  }

  void SetLearningRate(double lr) override {
    const auto lock = lock_.Write();
    store_.SetLearningRate(lr);
  }

  uint64_t steps() const override {
    const auto lock = lock_.Read();
    return data().steps;
  }

  int64_t rows() const override {
    const auto lock = lock_.Read();
    return std::accumulate(data().rows.begin(), data().rows.end(), int64_t{0});
  }

  uint64_t bytes() const override {
    const auto lock = lock_.Read();
    return data().index.bytes() + data().pages.bytes();
  }

 private:
  const TableData& data() const { return store_.data(); }

  void ReadBatch(std::span<const int64_t> ids, Holding* holdings, float* out) const {
    FindHoldings(data(), ids, holdings);
    std::array<const float*, kRowBatch> batch;
    for (size_t i = 0; i < ids.size(); ++i) {
      batch[i] = holdings[i].is_row() ? data().Row(holdings[i].slot()) : nullptr;
      if (batch[i] == nullptr) InitialRow(data().options, ids[i], out + i * width_);
    }
    GatherRows(std::span(batch).first(ids.size()), width_, out);
  }

  absl::Status RecordUse(std::span<const int64_t> ids, std::span<const int64_t> absent) {
    ASSIGN_OR_RETURN(const DistinctIds distinct, Distinct({&absent, 1}, budget_));
    const auto lock = lock_.Write();
    RETURN_IF_ERROR(store_.OwnIndex());
    RETURN_IF_ERROR(store_.Sight(distinct.ids.span<const int64_t>()));
    store_.MarkUsed(ids);
    return absl::OkStatus();
  }

  // Finds the rows that a step writes, and does all that can fail. Creating rows comes last.
  absl::Status Prepare(std::span<const int64_t> ids, std::span<Holding> holdings,
                       ThreadPool& pool) {
    const auto find = [&](int64_t begin, int64_t end) {
      FindHoldings(data(), ids.subspan(begin, end - begin), &holdings[begin]);
    };
    ForRowBatches(pool, std::ssize(ids), 1, find);
    RETURN_IF_ERROR(store_.OwnRows(holdings));
    RETURN_IF_ERROR(store_.OwnIndex());
    if (!admits_at_once_) return absl::OkStatus();
    const std::vector<int64_t> absent = IdsWithoutRows(ids, holdings);
    if (absent.empty()) return absl::OkStatus();
    RETURN_IF_ERROR(store_.Sight(absent));
    ForRowBatches(pool, std::ssize(ids), 1, find);
    return absl::OkStatus();
  }

  Arrays ArraysAt(Holding holding) const {
    if (!holding.is_row()) return {};
    Arrays arrays{data().Row(holding.slot()), {}};
    const StateLayout& layout = data().layout;
    if (layout.arrays > 0) arrays.state[0] = arrays.value + width_;
    if (layout.arrays > 1) arrays.state[1] = arrays.state[0] + layout.width;
    return arrays;
  }

  absl::Status Step(const Rule& rule, const MergedRows& merged, ThreadPool& pool) {
    const auto ids = merged.ids.span<const int64_t>();
    ASSIGN_OR_RETURN(const LoDTensor found, AllocateIn(budget_, DType::kInt32, {std::ssize(ids)}));
    const std::span<Holding> holdings = found.span<Holding>();
    RETURN_IF_ERROR(Prepare(ids, holdings, pool));
    ForRowBatches(pool, rule.halted() ? 0 : std::ssize(ids), width_,
                  [&](int64_t begin, int64_t end) {
                    std::array<Arrays, kRowBatch> batch;
                    for (int64_t i = begin; i < end; ++i) batch[i - begin] = ArraysAt(holdings[i]);
                    StepRows(rule, std::span(batch).first(end - begin), width_,
                             &merged.values.span<float>()[begin * width_], merged.weight);
                  });
    store_.MarkUsed(ids);
    store_.EndStep();
    return absl::OkStatus();
  }

  const int64_t width_;
  const int64_t height_;
  const bool admits_at_once_;
  const MemoryBudget budget_;

  TurnLock lock_;
  TableStore store_;  // Guarded by lock_.
};

}  // namespace
}  // namespace params

absl::StatusOr<std::unique_ptr<Table>> Table::Create(TableOptions options, int servers,
                                                     MemoryBudget budget) {
  if (servers < 1 || servers > kShards) {
    return InvalidArgument("a table spreads over 1 to ", kShards, " servers, not ", servers);
  }
  return Restore(options, 0, std::move(budget));
}

absl::StatusOr<std::unique_ptr<Table>> Table::Restore(TableOptions options, uint64_t steps,
                                                      MemoryBudget budget) {
  RETURN_IF_ERROR(CheckTableOptions(options));
  auto table = std::make_unique<params::PagedTable>(options, steps, std::move(budget));
  RETURN_IF_ERROR(table->Init());
  return table;
}

}  // namespace sluice
