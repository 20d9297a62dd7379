#include "params/table.h"

#include <algorithm>
#include <mutex>
#include <numeric>
#include <shared_mutex>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/thread/fair_shared_mutex.h"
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

  absl::Status Init() {
    RETURN_IF_ERROR(store_.Init());
    PublishCounts();
    return absl::OkStatus();
  }

  absl::Status CheckOn(const Variable& gradient, ThreadPool*) const override {
    const auto* sparse = std::get_if<SelectedRows>(&gradient);
    if (sparse == nullptr) {
      return InvalidArgument("a table takes its gradient as selected_rows, not as ",
                             NameOf(KindOf(gradient)));
    }
    const std::span<const int64_t> ids = sparse->rows();
    RETURN_IF_ERROR(CheckHeight(ids, height_));
    RETURN_IF_ERROR(CheckSparse(*sparse, width_));
    const std::shared_lock lock(lock_);
    if (!admits_at_once_ || !store_.MayRefuse(std::ssize(ids))) return absl::OkStatus();
    ASSIGN_OR_RETURN(const DistinctIds distinct, Distinct({&ids, 1}, budget_));
    return store_.CheckRoom(distinct.ids.span<const int64_t>());
  }

  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUpdate(UpdateKind kind,
                                                                std::span<const Gradient> gradients,
                                                                ThreadPool& pool) override {
    ASSIGN_OR_RETURN(const MergedRows merged, MergeRows(gradients, width_, budget_, pool));
    ASSIGN_OR_RETURN(const LoDTensor found,
                     AllocateIn(budget_, DType::kInt32, {merged.ids.numel()}));
    auto change = std::make_unique<Change>(*this);
    RETURN_IF_ERROR(
        Prepare(merged.ids.span<const int64_t>(), found.span<Holding>(), *change, pool));
    const Rule rule = kind == UpdateKind::kAddDeltas
                          ? kAddRule
                          : RuleFor(data().options.optimizer, data().steps + 1);
    change->finish = [this, rule, merged, found](bool added_rows, ThreadPool& threads) {
      if (added_rows) FindAll(merged.ids.span<const int64_t>(), found.span<Holding>(), threads);
      Step(rule, merged, found.span<Holding>(), threads);
    };
    return change;
  }

  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUse(std::span<const RowUse> uses,
                                                             ThreadPool&) override {
    std::vector<std::span<const int64_t>> lists;
    for (const RowUse& use : uses) {
      if (!use.absent.empty()) lists.push_back(use.absent);
    }
    if (uses.empty() || (lists.empty() && !data().tracks_use()))
      return std::unique_ptr<PreparedChange>();
    ASSIGN_OR_RETURN(const DistinctIds distinct, Distinct(lists, budget_));
    // A lookup is one sighting of an id, however often it lists the id.
    std::vector<uint32_t> counts(distinct.ids.numel());
    std::vector<size_t> last_list(counts.size(), SIZE_MAX);
    const int64_t* position = distinct.positions.span<const int64_t>().data();
    for (size_t list = 0; list < lists.size(); ++list) {
      for (size_t i = 0; i < lists[list].size(); ++i, ++position) {
        if (std::exchange(last_list[*position], list) != list) ++counts[*position];
      }
    }
    auto change = std::make_unique<Change>(*this);
    RETURN_IF_ERROR(store_.OwnIndex());
    RETURN_IF_ERROR(
        change->Reserve(store_.NewcomersAmong(distinct.ids.span<const int64_t>(), counts)));
    change->finish = [this, all = std::vector(uses.begin(), uses.end())](bool, ThreadPool&) {
      for (const RowUse& use : all) store_.MarkUsed(use.ids);
    };
    return change;
  }

  uint64_t BytesTouchedByUpdate(const Variable& gradient) const override {
    const auto* sparse = std::get_if<SelectedRows>(&gradient);
    const uint64_t ids = sparse != nullptr ? sparse->rows().size() : 0;
    return BytesOf(gradient) + 2 * ids * (data().stride * sizeof(float) + kIndexBytesPerId) +
           (data().tracks_use() ? bytes() : 0);
  }

  absl::StatusOr<LoDTensor> ReadRows(std::span<const int64_t> ids, ThreadPool& pool,
                                     std::vector<int64_t>* absent) override {
    RETURN_IF_ERROR(CheckHeight(ids, height_));
    ASSIGN_OR_RETURN(LoDTensor out,
                     AllocateIn(budget_, DType::kFloat32, {std::ssize(ids), width_}));
    ASSIGN_OR_RETURN(const LoDTensor found, AllocateIn(budget_, DType::kInt32, {std::ssize(ids)}));
    const std::span<Holding> holdings = found.span<Holding>();
    {
      const std::shared_lock lock(lock_);
      ForRowBatches(pool, std::ssize(ids), width_, [&](int64_t begin, int64_t end) {
        ReadBatch(ids.subspan(begin, end - begin), &holdings[begin],
                  &out.span<float>()[begin * width_]);
      });
    }
    if (absent != nullptr) *absent = IdsWithoutRows(ids, holdings);
    return out;
  }

  absl::Status Assign(const SelectedRows& rows, ThreadPool& pool) override {
    RETURN_IF_ERROR(Check(rows));
    ASSIGN_OR_RETURN(const MergedRows merged,
                     MergeRows(std::array{Gradient{rows}}, width_, budget_, pool));
    const auto ids = merged.ids.span<const int64_t>();
    if (ids.size() != rows.rows().size()) return InvalidArgument("a row is assigned twice");
    std::vector<Holding> holdings(ids.size());
    Change change(*this);
    RETURN_IF_ERROR(Prepare(ids, holdings, change, pool));
    change.finish = [&](bool added_rows, ThreadPool&) {
      if (added_rows) FindAll(ids, holdings, pool);
      for (size_t i = 0; i < ids.size(); ++i) {
        if (!holdings[i].is_row()) continue;
        std::copy_n(&merged.values.span<float>()[i * width_], width_,
                    data().Row(holdings[i].slot()));
      }
      store_.MarkUsed(ids);
    };
    change.Commit(pool);
    return absl::OkStatus();
  }

  absl::StatusOr<SelectedRows> ReadAll() override {
    const std::shared_lock lock(lock_);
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
    const std::unique_lock lock(lock_);
    store_.KeepSightings();
  }

  std::unique_ptr<TableSnapshot> Snapshot() const override {
    const std::shared_lock lock(lock_);
    return std::make_unique<FrozenTable>(data());
  }

  absl::Status RestoreShard(const ShardImage& image) override {
    const std::unique_lock lock(lock_);
    absl::Status status = store_.RestoreShard(image);
    PublishCounts();
    return status;
  }

  void SetLearningRate(double lr) override {
    const std::unique_lock lock(lock_);
    store_.SetLearningRate(lr);
  }

  uint64_t steps() const override { return steps_; }
  int64_t rows() const override { return rows_; }
  uint64_t bytes() const override { return bytes_; }

 private:
  // Holds the table's lock and the entries and rows reserved for new ids.
  class Change final : public PreparedChange {
   public:
    explicit Change(PagedTable& table) : table_(table), lock_(table.lock_) {}
    ~Change() override {
      if (!lock_.owns_lock()) return;
      table_.store_.CancelSightings(newcomers_);
      table_.PublishCounts();
    }

    absl::Status Reserve(std::vector<TableStore::Newcomer> newcomers) {
      RETURN_IF_ERROR(table_.store_.ReserveSightings(newcomers));
      newcomers_ = std::move(newcomers);
      return absl::OkStatus();
    }

    void Commit(ThreadPool& pool) override {
      table_.store_.CommitSightings(newcomers_);
      finish(!newcomers_.empty(), pool);
      table_.PublishCounts();
      lock_.unlock();
    }

    // The rest of the commit, once the new rows exist.
    std::function<void(bool added_rows, ThreadPool&)> finish;

   private:
    PagedTable& table_;
    std::unique_lock<FairSharedMutex> lock_;
    std::vector<TableStore::Newcomer> newcomers_;
  };

  void PublishCounts() {
    steps_ = data().steps;
    rows_ = std::accumulate(data().rows.begin(), data().rows.end(), int64_t{0});
    bytes_ = data().index.bytes() + data().pages.bytes();
  }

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

  void FindAll(std::span<const int64_t> ids, std::span<Holding> holdings, ThreadPool& pool) const {
    ForRowBatches(pool, std::ssize(ids), 1, [&](int64_t begin, int64_t end) {
      FindHoldings(data(), ids.subspan(begin, end - begin), &holdings[begin]);
    });
  }

  // Finds the rows that a step writes, and does all that can fail.
  absl::Status Prepare(std::span<const int64_t> ids, std::span<Holding> holdings, Change& change,
                       ThreadPool& pool) {
    FindAll(ids, holdings, pool);
    RETURN_IF_ERROR(store_.OwnRows(holdings));
    RETURN_IF_ERROR(store_.OwnIndex());
    if (!admits_at_once_) return absl::OkStatus();
    const std::vector<int64_t> absent = IdsWithoutRows(ids, holdings);
    if (absent.empty()) return absl::OkStatus();
    return change.Reserve(store_.NewcomersAmong(absent));
  }

  Arrays ArraysAt(Holding holding) const {
    if (!holding.is_row()) return {};
    Arrays arrays{data().Row(holding.slot()), {}};
    const StateLayout& layout = data().layout;
    if (layout.arrays > 0) arrays.state[0] = arrays.value + width_;
    if (layout.arrays > 1) arrays.state[1] = arrays.state[0] + layout.width;
    return arrays;
  }

  void Step(const Rule& rule, const MergedRows& merged, std::span<const Holding> holdings,
            ThreadPool& pool) {
    const auto ids = merged.ids.span<const int64_t>();
    ForRowBatches(pool, rule.halted() ? 0 : std::ssize(ids), width_,
                  [&](int64_t begin, int64_t end) {
                    std::array<Arrays, kRowBatch> batch;
                    for (int64_t i = begin; i < end; ++i) batch[i - begin] = ArraysAt(holdings[i]);
                    StepRows(rule, std::span(batch).first(end - begin), width_,
                             &merged.values.span<float>()[begin * width_], merged.weight);
                  });
    store_.MarkUsed(ids);
    store_.EndStep();
  }

  const int64_t width_;
  const int64_t height_;
  const bool admits_at_once_;
  const MemoryBudget budget_;

  std::atomic<uint64_t> steps_ = 0;
  std::atomic<int64_t> rows_ = 0;
  std::atomic<uint64_t> bytes_ = 0;

  mutable FairSharedMutex lock_;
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
