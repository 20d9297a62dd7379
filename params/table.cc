#include "params/table.h"

#include <algorithm>
#include <array>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <utility>

#include "core/status.h"
#include "core/tensor/merge_rows.h"
#include "core/tensor/shape.h"
#include "params/admission.h"
#include "params/table_changes.h"
#include "params/update_cost.h"

namespace sluice {
namespace {

using params::RowWrite;
using params::ShardSet;
using ShardGuard = params::ShardLocks::Guard;
using LockMode = params::ShardLocks::Mode;

// Even an empty table counts this much, so that the budget bounds the number of tables.
constexpr size_t kLeastTableBytes = 16 * kKiB;

}  // namespace

absl::StatusOr<std::unique_ptr<Table>> Table::Create(TableOptions options, int servers,
                                                     const MemoryBudget& budget) {
  if (servers < 1 || servers > kShards) {
    return InvalidArgument("a table spreads over 1 to ", kShards, " servers, not ", servers);
  }
  return Restore(options, 0, budget);
}

absl::StatusOr<std::unique_ptr<Table>> Table::Restore(TableOptions options, uint64_t steps,
                                                      const MemoryBudget& budget,
                                                      uint64_t optimizer_start) {
  RETURN_IF_ERROR(CheckTableOptions(options));
  if (StepsOfOptimizer(steps, optimizer_start) < 0)
    return InvalidArgument("its optimizer began after its last step");
  std::unique_ptr<Table> table(new Table(options, steps, optimizer_start, budget));
  params::TableContext& context = table->state_.context();
  RETURN_IF_ERROR(context.index_pages.Reserve(kLeastTableBytes));
  RETURN_IF_ERROR(context.metadata.Charge(2 * sizeof(Table) + kLeastTableBytes));
  return table;
}

absl::StatusOr<ShardImage> Table::ExportShard(int shard) const {
  const ShardGuard guard(state_.locks, LockMode::kShared, ShardSet::Only(shard));
  return state_.shards.Export(shard, context().options, state_.steps);
}

absl::Status Table::ImportShard(int shard, const ShardImage& image) {
  const ShardGuard guard(state_.locks, LockMode::kExclusive, ShardSet::Only(shard));
  return state_.shards.Import(shard, image, state_.steps);
}

void Table::DropShard(int shard) {
  const ShardGuard guard(state_.locks, LockMode::kExclusive, ShardSet::Only(shard));
  state_.shards.Drop(shard);
}

absl::Status Table::RestoreShard(const ShardImage& image) {
  RETURN_IF_ERROR(image.Check(options()));
  // A candidate's row in the image starts with its id.
  const auto ids = (image.ids.numel() > 0 ? image.ids : image.candidates).span<const int64_t>();
  return ids.empty() ? absl::OkStatus() : ImportShard(ShardOf(ids[0]), image);
}

absl::StatusOr<params::MergedRows> Table::DistinctRows(const SelectedRows& rows,
                                                       ThreadPool& pool) const {
  ASSIGN_OR_RETURN(params::MergedRows merged,
                   params::MergeGradients(std::array{Gradient{rows}}, RowWidth(rows.value().dims()),
                                          context().budget, pool));
  if (!merged.distinct.has_repeats()) return merged;
  std::vector<bool> seen(merged.distinct.ids.size());
  size_t i = 0;
  for (; !seen[merged.distinct.positions[i]]; ++i) seen[merged.distinct.positions[i]] = true;
  return InvalidArgument("row ", rows.rows()[i], " is assigned twice");
}

absl::Status Table::Assign(const SelectedRows& rows, ThreadPool& pool) {
  RETURN_IF_ERROR(Check(rows));
  ASSIGN_OR_RETURN(params::MergedRows distinct, DistinctRows(rows, pool));
  ASSIGN_OR_RETURN(const auto change,
                   PrepareWrite(state_, RowWrite::kAssignValues, std::move(distinct), pool));
  change->Commit(pool);
  return absl::OkStatus();
}

absl::Status Table::CheckNewRows(const SelectedRows& rows, ThreadPool& pool, uint32_t array) const {
  RETURN_IF_ERROR(context().CheckArray(array));
  RETURN_IF_ERROR(params::CheckHeight(rows.rows(), context().height));
  if (!AllFinite(rows.value())) return InvalidArgument("the values hold NaN or infinity");
  RETURN_IF_ERROR(params::CheckSparse(rows, context().WidthOf(array), {&pool}));
  const bool ascending =
      std::ranges::adjacent_find(rows.rows(), std::greater_equal()) == rows.rows().end();
  return ascending ? absl::OkStatus() : DistinctRows(rows, pool).status();
}

absl::StatusOr<RowPromise> Table::PromiseNewRows(const SelectedRows& rows, bool grow,
                                                 ThreadPool& pool) {
  return params::PromiseRows(state_, rows.rows_buffer(), grow, pool);
}

absl::StatusOr<std::unique_ptr<PreparedChange>> Table::PrepareSetRows(
    const SelectedRows& rows, ThreadPool& pool, std::optional<uint32_t> array) {
  ASSIGN_OR_RETURN(params::MergedRows distinct, DistinctRows(rows, pool));
  return PrepareWrite(state_, array ? RowWrite::kReplaceArray : RowWrite::kReplaceRows,
                      std::move(distinct), pool, array.value_or(0));
}

absl::StatusOr<std::unique_ptr<PreparedChange>> Table::PrepareDeleteRows(
    std::span<const int64_t> ids) {
  return PrepareRemoval(state_, ids);
}

absl::StatusOr<SelectedRows> Table::ReadAll(uint64_t* steps) {
  uint64_t unwanted = 0;
  return ReadAllRows(state_, steps != nullptr ? *steps : unwanted);
}

void Table::KeepSightings() {
  if (context().admit_after == 1) return;
  const ShardGuard guard(state_.locks, LockMode::kExclusive, ShardSet::All());
  state_.shards.KeepSightings();
}

std::vector<std::vector<int64_t>> Table::OpenSightings() const {
  std::vector<std::vector<int64_t>> lookups;
  const ShardGuard guard(state_.locks, LockMode::kShared, ShardSet::All());
  for (int number = 0; number < kShards; ++number) {
    if (state_.shards[number] != nullptr) state_.shards[number]->ListOpenSightings(lookups);
  }
  return lookups;
}

TableOptions Table::CurrentOptions() const {
  TableOptions options = context().options;
  options.optimizer = state_.optimizer;
  return options;
}

TableOptions Table::options() const {
  const std::shared_lock update_lock(state_.update_mutex);
  const ShardGuard guard(state_.locks, LockMode::kShared, ShardSet::Only(0));
  return CurrentOptions();
}

absl::Status Table::CheckRowsFit(const TableOptions& options) const {
  if (options.height == context().height || options.height == 0) return absl::OkStatus();
  const ShardGuard guard(state_.locks, LockMode::kShared, ShardSet::All());
  absl::Status status;
  for (int number = 0; number < kShards && status.ok(); ++number) {
    if (state_.shards[number] == nullptr) continue;
    state_.shards[number]->index().ForEach([&](const params::IndexEntry& entry) {
      if (status.ok()) status = params::CheckHeight({&entry.id, 1}, options.height);
    });
  }
  return status;
}

void Table::SetOptions(const TableOptions& options) {
  const std::unique_lock update_lock(state_.update_mutex);
  const ShardGuard guard(state_.locks, LockMode::kExclusive, ShardSet::All());
  // These decide what a saved row and candidate mean.
  if (options.admit_after != context().admit_after ||
      params::TracksUse(options) != context().tracks_use) {
    state_.shards.SpoilLogs();
  }
  state_.context().Configure(options);
  state_.optimizer = options.optimizer;
}

absl::StatusOr<std::unique_ptr<Table>> Table::CopyWithFreshState(const TableOptions& options,
                                                                 uint64_t optimizer_steps) const {
  const std::shared_lock update_lock(state_.update_mutex);
  const ShardGuard guard(state_.locks, LockMode::kShared, ShardSet::All());
  const uint64_t steps = state_.steps;
  ASSIGN_OR_RETURN(std::unique_ptr<Table> copy,
                   Restore(options, steps, context().budget, steps - optimizer_steps));
  for (int number = 0; number < kShards; ++number) {
    RETURN_IF_ERROR(state_.shards.ExportPieces(
        number, options, steps, [](const params::IndexEntry&) { return true; },
        [&](const ShardImage& piece) {
          ASSIGN_OR_RETURN(const ShardImage fresh, piece.WithFreshState(options));
          return copy->ImportShard(number, fresh);
        }));
  }
  return copy;
}

std::unique_ptr<TableSnapshot> Table::Snapshot() const {
  const std::shared_lock update_lock(state_.update_mutex);
  const ShardGuard guard(state_.locks, LockMode::kShared, ShardSet::All());
  return std::make_unique<TableSnapshot>(CurrentOptions(), state_.steps, state_.optimizer_start,
                                         state_.shards);
}

std::unique_ptr<TableSnapshot> Table::SnapshotWithChanges() {
  const std::unique_lock update_lock(state_.update_mutex);
  const ShardGuard guard(state_.locks, LockMode::kExclusive, ShardSet::All());
  const uint64_t since_steps = std::exchange(state_.logs_start, state_.steps);
  std::optional<TableSnapshot::Changes> changes;
  if (auto logs = state_.shards.RestartLogs()) changes = {*std::move(logs), since_steps};
  return std::make_unique<TableSnapshot>(CurrentOptions(), state_.steps, state_.optimizer_start,
                                         state_.shards, std::move(changes));
}

absl::Status Table::CheckOn(const Variable& gradient, ElementCheck elements) const {
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  if (sparse == nullptr) {
    return InvalidArgument("a table takes its gradient as selected_rows, not as ",
                           NameOf(KindOf(gradient)));
  }
  const std::span<const int64_t> ids = sparse->rows();
  RETURN_IF_ERROR(params::CheckHeight(ids, context().height));
  RETURN_IF_ERROR(params::CheckSparse(*sparse, context().width, elements));
  const params::ShardArray& shards = state_.shards;
  if (context().admit_after > 1 || !shards.MayRefuse(std::ssize(ids))) return absl::OkStatus();
  ASSIGN_OR_RETURN(const DistinctIds distinct, FindDistinctIds({&ids, 1}, context().budget));
  const ShardGuard guard(state_.locks, distinct.ids);
  return params::Admission::CheckRoom(shards, SightingsOf(distinct.ids, shards, nullptr, 1));
}

UpdateCost Table::CostOfUpdate(const Variable& gradient) const {
  const uint64_t ids = std::get<SelectedRows>(gradient).rows().size();
  const bool creates_rows = context().admit_after == 1;
  return {.scratch = params::ScratchBytesOfRows(ids, context().width),
          .growth = creates_rows ? params::GrowthBytesOfRows(ids, context().stride) : 0};
}

absl::StatusOr<RowPromise> Table::PromiseRows(const Variable& gradient, bool grow,
                                              ThreadPool& pool) {
  if (context().admit_after > 1) return RowPromise();
  return PromiseNewRows(std::get<SelectedRows>(gradient), grow, pool);
}

absl::StatusOr<std::unique_ptr<PreparedChange>> Table::PrepareUpdate(
    UpdateKind kind, std::span<const Gradient> gradients, ThreadPool& pool) {
  ASSIGN_OR_RETURN(params::MergedRows merged,
                   params::MergeGradients(gradients, context().width, context().budget, pool));
  const RowWrite write =
      kind == UpdateKind::kAddDeltas ? RowWrite::kAddDeltas : RowWrite::kOptimizerStep;
  return PrepareWrite(state_, write, std::move(merged), pool);
}

absl::StatusOr<std::unique_ptr<PreparedChange>> Table::PrepareUse(std::span<const RowUse> uses,
                                                                  ThreadPool& pool) {
  return params::PrepareUse(state_, uses, pool);
}

void Table::SetLearningRate(double lr) {
  const std::unique_lock lock(state_.update_mutex);
  params::SetRate(state_.optimizer, lr);
}

Optimizer Table::optimizer() const {
  const std::shared_lock lock(state_.update_mutex);
  return state_.optimizer;
}

void Table::SetOptimizer(const Optimizer& optimizer) {
  TableOptions changed = options();
  changed.optimizer = optimizer;
  SetOptions(changed);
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
