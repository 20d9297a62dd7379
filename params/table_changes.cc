#include "params/table_changes.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "core/status.h"
#include "core/tensor/merge_rows.h"
#include "params/admission.h"

namespace sluice::params {
namespace {

using Location = ShardArray::Location;
using enum ShardLocks::Mode;

ShardSet ShardsOf(std::span<const int64_t> ids) {
  ShardSet shards;
  shards.AddShardsOf(ids);
  return shards;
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

// Prepare finds the rows, copies the pages that a snapshot holds, and reserves the rows that are
// new.
class WriteOfRows final : public PreparedChange {
 public:
  WriteOfRows(TableState& table, RowWrite write, uint32_t array, MergedRows rows)
      : table_(table),
        shards_(table.shards),
        write_(write),
        array_(array),
        rows_(std::move(rows)),
        update_lock_(table.update_mutex),
        guard_(table.locks, kExclusive,
               is_step() && table.context().tracks_use ? ShardSet::All()
                                                       : ShardsOf(rows_.distinct.ids)),
        admission_(table.shards) {}

  absl::Status Prepare(ThreadPool& pool) {
    const TableContext& context = table_.context();
    const std::span<const int64_t> ids = rows_.distinct.ids;
    ASSIGN_OR_RETURN(locations_, context.budget.Allocate(ids.size() * sizeof(Location)));
    RETURN_IF_ERROR(shards_.MakeWritable(guard_.shards()));
    const bool all_have_rows = shards_.Locate(ids, locations(), &pool);
    if (context.snapshots > 0) {
      for (const Location& location : std::span(locations(), ids.size())) {
        if (!location.state.is_row()) continue;
        RETURN_IF_ERROR(shards_[location.shard]->MakeRowWritable(location.state.slot()));
      }
    }
    // Where admission takes several sightings, only lookups count, and the gradient is dropped.
    const bool creates = write_ == RowWrite::kReplaceRows || write_ == RowWrite::kReplaceArray;
    if (all_have_rows || (context.admit_after > 1 && !creates)) return absl::OkStatus();
    RETURN_IF_ERROR(
        admission_.Reserve(SightingsOf(ids, locations(), context.admit_after), table_.steps, pool));
    admission_.ForEach(
        [&](const Sighting& sighting) { locations()[sighting.position].state = sighting.after; });
    return absl::OkStatus();
  }

  void Commit(ThreadPool& pool) override {
    admission_.Commit(pool);
    shards_.MarkUsed(rows_.distinct.ids, table_.steps, pool);
    shards_.MarkChanged({locations(), rows_.distinct.ids.size()}, pool);
    if (is_step()) {
      Step(pool);
      const uint64_t steps = ++table_.steps;
      if (table_.context().tracks_use) shards_.EndStep(steps, pool);
    } else {
      Assign(pool);
    }
    shards_.CountCommit(guard_.shards());
    guard_.Unlock();
    update_lock_.unlock();
  }

 private:
  bool is_step() const {
    return write_ == RowWrite::kOptimizerStep || write_ == RowWrite::kAddDeltas;
  }
  Location* locations() const { return reinterpret_cast<Location*>(locations_.data()); }

  void Step(ThreadPool& pool) const {
    const Rule rule = write_ == RowWrite::kAddDeltas
                          ? kAddRule
                          : RuleFor(table_.optimizer, table_.steps + 1 - table_.optimizer_start);
    if (rule.halted()) return;
    const int64_t width = table_.context().width;
    const int64_t count = std::ssize(rows_.distinct.ids);
    ForRowBatches(&pool, count, width, [&](int64_t begin, int64_t end) {
      const int64_t stride = table_.context().stride;
      const int64_t second_state = width + table_.context().state_width;
      const Location* location = locations() + begin;
      std::array<Arrays, kRowBatch> batch;
      for (Arrays& row : std::span(batch).first(end - begin)) {
        row = {};
        if (location->state.is_row()) {
          row.value = shards_.Row(*location);
          if (stride > width) row.state[0] = row.value + width;
          if (stride > second_state) row.state[1] = row.value + second_state;
        }
        ++location;
      }
      StepRows(rule, std::span(batch).first(end - begin), width, rows_.row(begin, width),
               rows_.weight);
    });
  }

  void Assign(ThreadPool& pool) const {
    const TableContext& context = table_.context();
    const int64_t width = context.WidthOf(array_);
    const int64_t offset = context.OffsetOf(array_);
    ForRowBatches(&pool, std::ssize(rows_.distinct.ids), width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (!locations()[i].state.is_row()) continue;
        float* state =
            std::copy_n(rows_.row(i, width), width, shards_.Row(locations()[i]) + offset);
        if (write_ != RowWrite::kReplaceRows) continue;
        std::fill_n(state, context.stride - width, context.initial_state);
      }
    });
  }

  TableState& table_;
  ShardArray& shards_;
  const RowWrite write_;
  const uint32_t array_;
  const MergedRows rows_;
  // A Location for each of the rows.
  Buffer locations_;
  std::unique_lock<FairSharedMutex> update_lock_;
  ShardLocks::Guard guard_;
  // It comes after the locks, so that it is undone while they are still held.
  Admission admission_;
};

// What training lookups leave behind: sightings, new rows and use marks.
class UseOfRows final : public PreparedChange {
 public:
  UseOfRows(TableState& table, std::span<const RowUse> uses, const ShardSet& shards)
      : table_(table),
        uses_(uses.begin(), uses.end()),
        guard_(table.locks, kExclusive, shards),
        admission_(table.shards) {}

  // `counts` has the number of new sightings of each of the distinct `absent` ids, or is empty for
  // one each. Some of these ids may have got a row since they were read.
  absl::Status Prepare(std::span<const int64_t> absent, std::span<const uint32_t> counts,
                       ThreadPool& pool) {
    RETURN_IF_ERROR(table_.shards.MakeWritable(guard_.shards()));
    if (absent.empty()) return absl::OkStatus();
    std::vector<Sighting> sightings = SightingsOf(absent, table_.shards, &pool, 1);
    if (!counts.empty()) {
      for (Sighting& sighting : sightings) sighting.added = counts[sighting.position];
    }
    return admission_.Reserve(std::move(sightings), table_.steps, pool);
  }

  void Commit(ThreadPool& pool) override {
    admission_.Commit(pool);
    for (const RowUse& use : uses_) table_.shards.MarkUsed(use.ids, table_.steps, pool);
    table_.shards.CountCommit(guard_.shards());
    guard_.Unlock();
  }

 private:
  TableState& table_;
  const absl::InlinedVector<RowUse, 1> uses_;
  ShardLocks::Guard guard_;
  // It comes after the lock, so that it is undone while that is still held.
  Admission admission_;
};

class RemovalOfRows final : public PreparedChange {
 public:
  RemovalOfRows(TableState& table, std::span<const int64_t> ids)
      : shards_(table.shards), ids_(ids), guard_(table.locks, kExclusive, ShardsOf(ids)) {}

  absl::Status Prepare() { return shards_.MakeWritable(guard_.shards(), /*indexes=*/true); }

  void Commit(ThreadPool&) override {
    shards_.Remove(ids_);
    shards_.CountCommit(guard_.shards());
    guard_.Unlock();
  }

 private:
  ShardArray& shards_;
  const std::span<const int64_t> ids_;
  ShardLocks::Guard guard_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareWrite(TableState& table, RowWrite write,
                                                             MergedRows rows, ThreadPool& pool,
                                                             uint32_t array) {
  auto change = std::make_unique<WriteOfRows>(table, write, array, std::move(rows));
  RETURN_IF_ERROR(change->Prepare(pool));
  return change;
}

absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUse(TableState& table,
                                                           std::span<const RowUse> uses,
                                                           ThreadPool& pool) {
  const TableContext& context = table.context();
  ShardSet shards;
  absl::InlinedVector<std::span<const int64_t>, 1> absent;
  for (const RowUse& use : uses) {
    shards.AddShardsOf(context.tracks_use ? use.ids : use.absent);
    if (!use.absent.empty()) absent.push_back(use.absent);
  }
  if (shards.empty()) return std::unique_ptr<PreparedChange>();
  DistinctIds distinct;
  if (!absent.empty()) {
    ASSIGN_OR_RETURN(distinct, FindDistinctIds(absent, context.budget, &pool));
  }
  // A lookup is one sighting of an id, however often it lists the id.
  std::vector<uint32_t> counts;
  if (absent.size() > 1 && context.admit_after > 1) counts = CountListsOfEachId(absent, distinct);
  auto change = std::make_unique<UseOfRows>(table, uses, shards);
  RETURN_IF_ERROR(change->Prepare(distinct.ids, counts, pool));
  return change;
}

absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareRemoval(TableState& table,
                                                               std::span<const int64_t> ids) {
  auto change = std::make_unique<RemovalOfRows>(table, ids);
  RETURN_IF_ERROR(change->Prepare());
  return change;
}

absl::StatusOr<RowPromise> PromiseRows(TableState& table, Buffer ids, bool grow, ThreadPool& pool) {
  TableContext& context = table.context();
  if (!grow && !context.refuses_when_full) return RowPromise();
  const ShardLocks::Guard guard(table.locks, kExclusive, ShardSet::All());
  RowPromise promise = context.promised.Add(std::move(ids));
  if (!grow && !table.shards.MayRefuse(0)) return promise;
  const std::vector<int64_t> all = context.promised.Ids();
  const std::span<const int64_t> list = all;
  ASSIGN_OR_RETURN(const DistinctIds distinct, FindDistinctIds({&list, 1}, context.budget));
  std::vector<Sighting> sightings =
      SightingsOf(distinct.ids, table.shards, &pool, context.admit_after);
  if (!grow || sightings.empty()) {
    RETURN_IF_ERROR(Admission::CheckRoom(table.shards, sightings));
    return promise;
  }
  // The admission is undone, but the memory that it made the table take stays with the table.
  RETURN_IF_ERROR(table.shards.MakeWritable(guard.shards()));
  RETURN_IF_ERROR(Admission(table.shards).Reserve(std::move(sightings), table.steps, pool));
  return promise;
}

}  // namespace sluice::params
