#include "params/table.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "core/status.h"
#include "core/tensor/merge_rows.h"
#include "core/text.h"
#include "params/admission.h"
#include "params/sum.h"
#include "params/update_cost.h"

namespace sluice {
namespace {

using params::kRowBatch;
using params::ShardSet;
using params::Sighting;
using Location = params::ShardArray::Location;
using ShardGuard = params::ShardLocks::Guard;
using LockMode = params::ShardLocks::Mode;

// Even an empty table counts this much, so that the budget bounds the number of tables.
constexpr size_t kLeastTableBytes = 16 * kKiB;

// One sighting of each of `ids` that has no row.
std::vector<Sighting> SightingsOf(std::span<const int64_t> ids, const Location* locations) {
  const auto lacks_row = [](const Location& location) { return !location.state.is_row(); };
  const size_t count = std::count_if(locations, locations + ids.size(), lacks_row);
  std::vector<Sighting> sightings;
  sightings.reserve(count);
  for (uint32_t i = 0; sightings.size() < count; ++i) {
    if (!lacks_row(locations[i])) continue;
    sightings.push_back({.id = ids[i],
                         .shard = locations[i].shard,
                         .position = i,
                         .before = locations[i].state.sightings()});
  }
  return sightings;
}

// The same for ids that are not located yet.
std::vector<Sighting> SightingsOf(std::span<const int64_t> ids, const params::ShardArray& shards,
                                  ThreadPool* pool) {
  const auto locations = std::make_unique_for_overwrite<Location[]>(ids.size());
  shards.Locate(ids, locations.get(), pool);
  return SightingsOf(ids, locations.get());
}

// For each distinct id, how many of `lists` have it.
std::vector<uint32_t> CountListsOfEachId(std::span<const std::span<const int64_t>> lists,
                                         const DistinctIds& distinct) {
  std::vector<uint32_t> counts(distinct.ids.size());
  std::vector<size_t> last_list(counts.size(), SIZE_MAX);
  const uint32_t* position = distinct.positions.data();
  for (size_t list = 0; list < lists.size(); ++list) {
    for (size_t i = 0; i < lists[list].size(); ++i, ++position) {
      if (std::exchange(last_list[*position], list) != list) ++counts[*position];
    }
  }
  return counts;
}

}  // namespace

// A change to the values of rows: a step, or an assignment. Prepare finds the rows, copies the
// pages that a snapshot holds, and reserves the rows that are new.
class Table::Update final : public PreparedChange {
 public:
  // With no `kind`, the rows' values replace those in the table, and that is no step.
  Update(Table& table, std::optional<UpdateKind> kind, params::MergedRows rows)
      : table_(table),
        shards_(table.shards_),
        kind_(kind),
        rows_(std::move(rows)),
        update_lock_(table.update_mutex_),
        guard_(table.shard_locks_, LockMode::kExclusive, ShardsToLock()),
        admission_(table.shards_) {}

  absl::Status Prepare(ThreadPool& pool) {
    const params::TableContext& context = table_.context();
    const std::span<const int64_t> ids = rows_.distinct.ids;
    ASSIGN_OR_RETURN(locations_, table_.budget_.Allocate(ids.size() * sizeof(Location)));
    RETURN_IF_ERROR(shards_.MakeWritable(guard_.shards()));
    shards_.Locate(ids, locations(), &pool);
    if (context.snapshots > 0) {
      for (const Location& location : std::span(locations(), ids.size())) {
        if (!location.state.is_row()) continue;
        RETURN_IF_ERROR(shards_[location.shard]->MakeRowWritable(location.state.slot()));
      }
    }
    // Where admission takes several sightings, only lookups count, and the gradient is dropped.
    if (context.options.admit_after > 1) return absl::OkStatus();
    std::vector<Sighting> sightings = SightingsOf(ids, locations());
    if (!MemoryBudget::Spending::current().promised) {
      RETURN_IF_ERROR(table_.CheckMemoryFor(sightings.size()));
    }
    RETURN_IF_ERROR(admission_.Reserve(std::move(sightings), table_.steps_, pool));
    admission_.ForEach(
        [&](const Sighting& sighting) { locations()[sighting.position].state = sighting.after; });
    return absl::OkStatus();
  }

  void Commit(ThreadPool& pool) override {
    admission_.Commit(pool);
    shards_.MarkUsed(rows_.distinct.ids, table_.steps_, pool);
    if (kind_) {
      StepRows(pool);
      const uint64_t steps = ++table_.steps_;
      if (table_.context().tracks_use) shards_.EndStep(steps, pool);
    } else {
      AssignRows();
    }
    shards_.CountCommit(guard_.shards());
    guard_.Unlock();
    update_lock_.unlock();
  }

 private:
  ShardSet ShardsToLock() const {
    if (kind_ && table_.context().tracks_use) return ShardSet::All();
    ShardSet shards;
    shards.AddShardsOf(rows_.distinct.ids);
    return shards;
  }

  Location* locations() const { return reinterpret_cast<Location*>(locations_.data()); }

  void StepRows(ThreadPool& pool) const {
    const params::Rule rule = kind_ == UpdateKind::kAddDeltas
                                  ? params::kAddRule
                                  : params::RuleFor(table_.optimizer_, table_.steps_ + 1);
    if (rule.halted()) return;
    const int64_t width = table_.context().options.width;
    const int64_t count = std::ssize(rows_.distinct.ids);
    params::ForRowBatches(&pool, count, width, [&](int64_t begin, int64_t end) {
      const params::StateLayout state = table_.context().state;
      const Location* location = locations() + begin;
      std::array<params::Arrays, kRowBatch> batch;
      for (params::Arrays& row : std::span(batch).first(end - begin)) {
        row = {};
        if (location->state.is_row()) {
          row.value = shards_.Row(*location);
          if (state.arrays > 0) row.state[0] = row.value + width;
          if (state.arrays > 1) row.state[1] = row.value + width + state.width;
        }
        ++location;
      }
      params::StepRows(rule, std::span(batch).first(end - begin), width, rows_.row(begin, width),
                       rows_.weight);
    });
  }

  void AssignRows() const {
    const int64_t width = table_.context().options.width;
    for (int64_t i = 0; i < std::ssize(rows_.distinct.ids); ++i) {
      if (!locations()[i].state.is_row()) continue;
      std::copy_n(rows_.row(i, width), width, shards_.Row(locations()[i]));
    }
  }

  Table& table_;
  params::ShardArray& shards_;
  const std::optional<UpdateKind> kind_;
  const params::MergedRows rows_;
  // A Location for each of the rows.
  Buffer locations_;
  std::unique_lock<FairSharedMutex> update_lock_;
  ShardGuard guard_;
  // It comes after the locks, so that it is undone while they are still held.
  params::Admission admission_;
};

// What training lookups leave behind: sightings, new rows and use marks.
class Table::Use final : public PreparedChange {
 public:
  Use(Table& table, std::span<const RowUse> uses, const ShardSet& shards)
      : table_(table),
        uses_(uses.begin(), uses.end()),
        guard_(table.shard_locks_, LockMode::kExclusive, shards),
        admission_(table.shards_) {}

  // `counts` has the number of new sightings of each of the distinct `absent` ids, or is empty for
  // one each. Some of these ids may have got a row since they were read.
  absl::Status Prepare(std::span<const int64_t> absent, std::span<const uint32_t> counts,
                       ThreadPool& pool) {
    RETURN_IF_ERROR(table_.shards_.MakeWritable(guard_.shards()));
    if (absent.empty()) return absl::OkStatus();
    std::vector<Sighting> sightings = SightingsOf(absent, table_.shards_, &pool);
    if (!counts.empty()) {
      for (Sighting& sighting : sightings) sighting.added = counts[sighting.position];
    }
    if (table_.context().options.admit_after == 1) {
      RETURN_IF_ERROR(table_.CheckMemoryFor(sightings.size()));
    }
    return admission_.Reserve(std::move(sightings), table_.steps_, pool);
  }

  void Commit(ThreadPool& pool) override {
    admission_.Commit(pool);
    for (const RowUse& use : uses_) table_.shards_.MarkUsed(use.ids, table_.steps_, pool);
    table_.shards_.CountCommit(guard_.shards());
    guard_.Unlock();
  }

 private:
  Table& table_;
  const absl::InlinedVector<RowUse, 1> uses_;
  ShardGuard guard_;
  // It comes after the lock, so that it is undone while that is still held.
  params::Admission admission_;
};

Table::Table(const TableOptions& options, uint64_t steps, MemoryBudget budget)
    : budget_(std::move(budget)),
      optimizer_(options.optimizer),
      steps_(steps),
      shards_(std::make_shared<params::TableContext>(options, budget_)) {}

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
  std::unique_ptr<Table> table(new Table(options, steps, std::move(budget)));
  RETURN_IF_ERROR(table->shards_.context().index_pages.Reserve(kLeastTableBytes));
  RETURN_IF_ERROR(table->shards_.context().metadata.Charge(2 * sizeof(Table) + kLeastTableBytes));
  return table;
}

absl::StatusOr<ShardImage> Table::ExportShard(int shard) const {
  const ShardGuard guard(shard_locks_, LockMode::kShared, ShardSet::Only(shard));
  return shards_.Export(shard, steps_);
}

absl::Status Table::ImportShard(int shard, const ShardImage& image) {
  const ShardGuard guard(shard_locks_, LockMode::kExclusive, ShardSet::Only(shard));
  return shards_.Import(shard, image, steps_);
}

void Table::DropShard(int shard) {
  const ShardGuard guard(shard_locks_, LockMode::kExclusive, ShardSet::Only(shard));
  shards_.Drop(shard);
}

absl::Status Table::RestoreShard(const ShardImage& image) {
  RETURN_IF_ERROR(params::TableShard::CheckImage(image, context()));
  // A candidate's row in the image starts with its id.
  const auto ids = (image.ids.numel() > 0 ? image.ids : image.candidates).span<const int64_t>();
  return ids.empty() ? absl::OkStatus() : ImportShard(ShardOf(ids[0]), image);
}

absl::Status Table::Assign(const SelectedRows& rows, ThreadPool& pool) {
  RETURN_IF_ERROR(Check(rows));
  ASSIGN_OR_RETURN(
      params::MergedRows merged,
      params::MergeGradients(std::array{Gradient{rows}}, context().options.width, budget_, pool));
  if (merged.distinct.has_repeats()) return InvalidArgument("a row is assigned twice");
  Update update(*this, std::nullopt, std::move(merged));
  RETURN_IF_ERROR(update.Prepare(pool));
  update.Commit(pool);
  return absl::OkStatus();
}

absl::StatusOr<SelectedRows> Table::ReadAll(uint64_t* steps) {
  const int64_t width = context().options.width;
  const ShardGuard guard(shard_locks_, LockMode::kShared, ShardSet::All());
  if (steps != nullptr) *steps = steps_;
  std::vector<std::pair<int64_t, const float*>> sorted;
  ASSIGN_OR_RETURN(const MemoryBudget::Lease sorting, budget_.Hold(rows() * sizeof(sorted[0])));
  sorted.reserve(rows());
  for (int number = 0; number < kShards; ++number) {
    const params::TableShard* shard = shards_[number];
    if (shard == nullptr) continue;
    shard->index().ForEach([&](const params::IndexEntry& entry) {
      if (entry.state.is_row()) sorted.emplace_back(entry.id, shard->Row(entry.state.slot()));
    });
  }
  ASSIGN_OR_RETURN(LoDTensor values,
                   params::AllocateIn(budget_, DType::kFloat32, {std::ssize(sorted), width}));
  std::sort(sorted.begin(), sorted.end());
  ASSIGN_OR_RETURN(const LoDTensor id_list,
                   params::AllocateIn(budget_, DType::kInt64, {std::ssize(sorted)}));
  const std::span<int64_t> ids = id_list.span<int64_t>();
  params::ForRowBatches(nullptr, std::ssize(sorted), width, [&](int64_t begin, int64_t end) {
    std::array<const float*, kRowBatch> batch;
    for (int64_t i = begin; i < end; ++i) std::tie(ids[i], batch[i - begin]) = sorted[i];
    params::GatherRows(std::span(batch).first(end - begin), width,
                       &values.span<float>()[begin * width]);
  });
  return SelectedRows::Wrap(id_list.buffer(), context().options.height, std::move(values));
}

void Table::KeepSightings() {
  if (context().options.admit_after == 1) return;
  const ShardGuard guard(shard_locks_, LockMode::kExclusive, ShardSet::All());
  shards_.KeepSightings();
}

std::unique_ptr<TableSnapshot> Table::Snapshot() const {
  const std::shared_lock update_lock(update_mutex_);
  const ShardGuard guard(shard_locks_, LockMode::kShared, ShardSet::All());
  TableOptions options = context().options;
  options.optimizer = optimizer_;
  return std::make_unique<TableSnapshot>(options, steps_, shards_);
}

absl::Status Table::CheckOn(const Variable& gradient, ThreadPool* pool) const {
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  if (sparse == nullptr) {
    return InvalidArgument("a table takes its gradient as selected_rows, not as ",
                           NameOf(KindOf(gradient)));
  }
  const TableOptions& options = context().options;
  const std::span<const int64_t> ids = sparse->rows();
  RETURN_IF_ERROR(params::CheckHeight(ids, options.height));
  RETURN_IF_ERROR(params::CheckSparse(*sparse, options.width, pool));
  if (options.admit_after > 1 || !shards_.MayRefuse(std::ssize(ids))) return absl::OkStatus();
  ASSIGN_OR_RETURN(const DistinctIds distinct, FindDistinctIds({&ids, 1}, budget_));
  const ShardGuard guard(shard_locks_, distinct.ids);
  return params::Admission::CheckRoom(shards_, SightingsOf(distinct.ids, shards_, nullptr));
}

absl::Status Table::CheckMemoryFor(size_t new_rows) const {
  const uint64_t needed = (rows() + new_rows) * context().stride * sizeof(float);
  const uint64_t has = context().row_pages.bytes();
  if (needed <= has || needed - has <= budget_.free()) return absl::OkStatus();
  return ResourceExhausted("the table cannot grow by ", new_rows, " rows: the server has used ",
                           FormatBytes(budget_.limit() - budget_.free()), " of ",
                           FormatBytes(budget_.limit()),
                           "; raise --max-memory, add servers, or let the table evict");
}

UpdateCost Table::CostOfUpdate(const Variable& gradient) const {
  const uint64_t ids = std::get<SelectedRows>(gradient).rows().size();
  const bool creates_rows = context().options.admit_after == 1;
  return {.scratch = params::ScratchBytesOfRows(ids, context().options.width),
          .growth = creates_rows ? params::GrowthBytesOfRows(ids, context().stride) : 0};
}

absl::StatusOr<RowPromise> Table::PromiseRows(const Variable& gradient, bool grow,
                                              ThreadPool& pool) {
  if (context().options.admit_after > 1 || !(grow || context().refuses_when_full)) {
    return RowPromise();
  }
  const ShardGuard guard(shard_locks_, LockMode::kExclusive, ShardSet::All());
  params::PromisedRows& promised = shards_.context().promised;
  RowPromise promise = promised.Add(std::get<SelectedRows>(gradient).rows_buffer());
  if (!grow && !shards_.MayRefuse(0)) return promise;
  const std::vector<int64_t> all = promised.Ids();
  const std::span<const int64_t> ids = all;
  ASSIGN_OR_RETURN(const DistinctIds distinct, FindDistinctIds({&ids, 1}, budget_));
  std::vector<Sighting> sightings = SightingsOf(distinct.ids, shards_, &pool);
  RETURN_IF_ERROR(params::Admission::CheckRoom(shards_, sightings));
  if (!grow || sightings.empty()) return promise;
  RETURN_IF_ERROR(CheckMemoryFor(sightings.size()));
  // The admission is undone, but the memory that it made the table take stays with the table.
  RETURN_IF_ERROR(shards_.MakeWritable(guard.shards()));
  RETURN_IF_ERROR(params::Admission(shards_).Reserve(std::move(sightings), steps_, pool));
  return promise;
}

absl::StatusOr<std::unique_ptr<PreparedChange>> Table::PrepareUpdate(
    UpdateKind kind, std::span<const Gradient> gradients, ThreadPool& pool) {
  ASSIGN_OR_RETURN(params::MergedRows merged,
                   params::MergeGradients(gradients, context().options.width, budget_, pool));
  auto update = std::make_unique<Update>(*this, kind, std::move(merged));
  RETURN_IF_ERROR(update->Prepare(pool));
  return update;
}

absl::StatusOr<LoDTensor> Table::GatherRows(std::span<const int64_t> ids, ThreadPool& pool,
                                            std::vector<int64_t>* absent, uint64_t& steps) {
  const TableOptions& options = context().options;
  const int64_t width = options.width;
  RETURN_IF_ERROR(params::CheckHeight(ids, options.height));
  ASSIGN_OR_RETURN(LoDTensor out,
                   params::AllocateIn(budget_, DType::kFloat32, {std::ssize(ids), width}));
  std::vector<uint8_t> is_absent(ids.size());
  std::atomic<size_t> absent_count = 0;
  ShardGuard guard(shard_locks_, ids);
  steps = steps_;
  params::ForRowBatches(&pool, std::ssize(ids), width, [&](int64_t begin, int64_t end) {
    const std::span<const int64_t> batch = ids.subspan(begin, end - begin);
    float* values = &out.span<float>()[begin * width];
    std::array<params::IndexEntry*, kRowBatch> entries;
    std::array<uint8_t, kRowBatch> shards;
    shards_.Find(batch, entries.data(), shards.data());
    std::array<const float*, kRowBatch> sources;
    size_t missing = 0;
    for (size_t i = 0; i < batch.size(); ++i) {
      if (entries[i] != nullptr && entries[i]->state.is_row()) {
        sources[i] = shards_.Row({shards[i], entries[i]->state});
        continue;
      }
      sources[i] = nullptr;
      InitialRow(options, batch[i], values + i * width);
      is_absent[begin + i] = 1;
      ++missing;
    }
    params::GatherRows(std::span(sources).first(batch.size()), width, values);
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

absl::StatusOr<std::unique_ptr<PreparedChange>> Table::PrepareUse(std::span<const RowUse> uses,
                                                                  ThreadPool& pool) {
  ShardSet shards;
  absl::InlinedVector<std::span<const int64_t>, 1> absent;
  for (const RowUse& use : uses) {
    shards.AddShardsOf(context().tracks_use ? use.ids : use.absent);
    if (!use.absent.empty()) absent.push_back(use.absent);
  }
  if (shards.empty()) return std::unique_ptr<PreparedChange>();
  DistinctIds distinct;
  if (!absent.empty()) {
    ASSIGN_OR_RETURN(distinct, FindDistinctIds(absent, budget_));
  }
  // A lookup is one sighting of an id, however often it lists the id.
  std::vector<uint32_t> counts;
  if (absent.size() > 1 && context().options.admit_after > 1) {
    counts = CountListsOfEachId(absent, distinct);
  }
  auto use = std::make_unique<Use>(*this, uses, shards);
  RETURN_IF_ERROR(use->Prepare(distinct.ids, counts, pool));
  return use;
}

void Table::SetLearningRate(double lr) {
  const std::unique_lock lock(update_mutex_);
  params::SetRate(optimizer_, lr);
}

uint64_t Table::BytesTouchedByUpdate(const Variable& gradient) const {
  // An id takes a probe of the index, and room in the lists that an update makes.
  constexpr uint64_t kBytesPerId = 128;
  const params::TableContext& table = context();
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  const uint64_t ids = sparse != nullptr ? sparse->rows().size() : 0;
  uint64_t touched =
      params::BytesOf(gradient) + ids * (2 * sizeof(float) * table.stride + kBytesPerId);
  // Eviction may scan the whole index, and a snapshot may make it be copied.
  if (table.tracks_use) touched += 2 * table.index_pages.bytes();
  if (table.snapshots > 0) {
    const uint64_t pages = table.index_pages.full_page_bytes() + table.row_pages.full_page_bytes();
    touched += 2 * std::min(ids * pages, bytes());
  }
  return touched;
}

uint64_t Table::bytes() const {
  return context().index_pages.bytes() + context().row_pages.bytes();
}

}  // namespace sluice
