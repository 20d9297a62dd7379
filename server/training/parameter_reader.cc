#include "server/training/parameter_reader.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "core/thread/parallel.h"
#include "params/row_digests.h"
#include "params/sum.h"

namespace sluice {
namespace {

// Probing for an id misses the cache about twice.
constexpr uint64_t kBytesPerProbe = 128;

bool HasDigests(const TrainCommand::Lookup& lookup) {
  return lookup.form == v1::Train::DIGESTED || lookup.form == v1::Train::CHANGED;
}

bool LeavesTrace(const DeclaredParameter& target, std::span<const int64_t> absent) {
  return target.is_table() && (!absent.empty() || target.table()->tracks_use());
}

}  // namespace

Work ParameterReader::WorkOf(const TrainCommand& train, const Targets& targets) {
  Work work{.locks_parameters = true};
  // A float32 pull shares the parameter's memory, and only another type is converted.
  for (const ParameterPtr& pulled : targets.pulls) {
    if (train.dtype != DType::kFloat32) work.bytes += pulled->parameter()->bytes();
  }
  for (size_t i = 0; i < train.lookups.size(); ++i) {
    const TrainCommand::Lookup& lookup = train.lookups[i];
    const uint64_t row_bytes = targets.lookups[i]->row_width() * sizeof(float);
    work.bytes += lookup.ids.numel() * (2 * row_bytes + kBytesPerProbe) +
                  lookup.bags.offsets.numel() * row_bytes;
  }
  return work;
}

absl::StatusOr<Change> ParameterReader::Prepare(Call& call, const Targets& targets) {
  const auto& train = std::get<TrainCommand>(call.command);
  Reply& reply = call.reply;
  const bool stamps = train.if_stamp || std::ranges::any_of(train.lookups, HasDigests);
  if (stamps) reply.response.set_stamp(commit_point_.stamp());
  if (train.if_stamp && *train.if_stamp != reply.response.stamp()) return Change();
  const auto add_value = [&](const std::string& name, LoDTensor value, uint64_t steps) {
    reply.response.add_versions(DeclaredParameter::VersionAfter(steps));
    reply.values.push_back({name, std::move(value)});
  };
  for (size_t i = 0; i < train.pulls.size(); ++i) {
    uint64_t steps = 0;
    ASSIGN_OR_RETURN(LoDTensor value, targets.pulls[i]->dense()->Read(train.dtype, &steps));
    add_value(train.pulls[i], std::move(value), steps);
  }
  if (train.lookups.empty()) return Change();
  const Work work = WorkOf(train, targets);
  const bool is_early =
      std::ranges::count(train.lookups, v1::Train::DIGESTED, &TrainCommand::Lookup::form) > 0;
  // A prefetch travels beside the push of a batch like it, which needs the room more.
  if (is_early && budget_.free() < 2 * work.bytes)
    return ResourceExhausted("the server has no room to spare for a prefetch");
  const bool in_parallel = !work.is_short();
  std::vector<Found> found(train.lookups.size());
  RETURN_IF_ERROR(RunTasks(in_parallel ? &pool_ : nullptr, std::ssize(found), [&](int64_t i) {
    const absl::Status status = LookUp(train, train.lookups[i], *targets.lookups[i], found[i]);
    return status.ok() ? status : Annotate(status, "look up ", Quote(train.lookups[i].name));
  }));
  for (size_t i = 0; i < found.size(); ++i) {
    for (LoDTensor& value : found[i].values)
      add_value(train.lookups[i].name, std::move(value), found[i].steps);
    if (stamps && LeavesTrace(*targets.lookups[i], found[i].absent))
      reply.response.set_leaves_trace(true);
  }
  if (train.read_only) return Change();
  Journal& journal = commit_point_.journal();
  if (!journal.leads()) return PrepareUses(targets.lookups, std::move(found), in_parallel);
  JournalRecord record = RecordOfUses(call, targets.lookups, found);
  ASSIGN_OR_RETURN(Change change, PrepareUses(targets.lookups, std::move(found), in_parallel));
  if (change == nullptr) return change;
  return [&journal, record = std::move(record), change = std::move(change)]() mutable {
    journal.Write(std::move(record.entry), std::move(record.values));
    change();
  };
}

void AddUse(JournalRecord& record, const std::string& table, RowUse use) {
  record.entry.mutable_uses();
  for (const std::span<const int64_t> ids : {use.ids, use.absent})
    record.values.push_back({table, LoDTensor::FromVector<int64_t>({ids.begin(), ids.end()})});
}

JournalRecord ParameterReader::RecordOfUses(const Call& call, std::span<const ParameterPtr> targets,
                                            std::span<const Found> found) const {
  JournalRecord record;
  AddApplied(record.entry, call.caller.client, call.id).set_recorded(true);
  for (size_t i = 0; i < found.size(); ++i) {
    if (!LeavesTrace(*targets[i], found[i].absent) || !variables_.Holds(targets[i])) continue;
    const bool marks = targets[i]->table()->tracks_use();
    AddUse(record, targets[i]->name(),
           {found[i].ids.first(marks ? found[i].ids.size() : 0), found[i].absent});
  }
  return record;
}

absl::Status ParameterReader::Replay(const JournalRecord& record) {
  std::vector<ParameterPtr> targets;
  std::vector<Found> found;
  uint64_t bytes = 0;
  for (size_t i = 0; i + 1 < record.values.size(); i += 2) {
    ASSIGN_OR_RETURN(targets.emplace_back(), variables_.FindParameter(record.values[i].name));
    const auto* ids = std::get_if<LoDTensor>(&record.values[i].value);
    const auto* absent = std::get_if<LoDTensor>(&record.values[i + 1].value);
    if (ids == nullptr || absent == nullptr || ids->dtype() != DType::kInt64 ||
        absent->dtype() != DType::kInt64)
      return InvalidArgument("the ids of a lookup must be int64");
    const auto lacking = absent->span<const int64_t>();
    found.push_back(
        {.ids = ids->span<const int64_t>(), .absent = {lacking.begin(), lacking.end()}});
    bytes += (ids->numel() + absent->numel()) * kBytesPerProbe;
  }
  return commit_point_.Commit(CommitPoint::Extent::kUses, [&] {
    return PrepareUses(targets, std::move(found), !Work{bytes}.is_short());
  });
}

absl::Status ParameterReader::LookUp(const TrainCommand& train, const TrainCommand::Lookup& lookup,
                                     const DeclaredParameter& target, Found& found) const {
  const std::shared_ptr<Parameter> parameter = target.parameter();
  std::vector<int64_t>* const absent =
      train.read_only && !HasDigests(lookup) ? nullptr : &found.absent;
  found.ids = lookup.ids.span<int64_t>();
  const auto point_at_rows = [&] {
    return parameter->PointAtRows(found.ids, pool_, absent, found.steps);
  };
  if (lookup.form == v1::Train::UNREAD) return point_at_rows().status();
  auto& values = found.values;
  if (lookup.form == v1::Train::BAGS) {
    RETURN_IF_ERROR(lookup.bags.Check(lookup.ids.numel()));
    ASSIGN_OR_RETURN(found.distinct, FindDistinctIds({&found.ids, 1}, budget_, &pool_));
    found.ids = found.distinct.ids;
    ASSIGN_OR_RETURN(const RowPointers rows, point_at_rows());
    ASSIGN_OR_RETURN(values.emplace_back(),
                     params::PoolRows(lookup.bags, found.distinct, rows, budget_, pool_));
  } else if (lookup.form == v1::Train::CHANGED) {
    ASSIGN_OR_RETURN(const RowPointers rows, point_at_rows());
    ASSIGN_OR_RETURN(const params::ChangedRows changed,
                     params::FindChangedRows(rows, lookup.digests.span<int64_t>(), budget_, pool_));
    values = {changed.rows, changed.places, changed.digests};
  } else {
    ASSIGN_OR_RETURN(values.emplace_back(),
                     parameter->ReadRows(found.ids, pool_, absent, &found.steps));
  }
  if (lookup.form == v1::Train::DIGESTED) {
    ASSIGN_OR_RETURN(const RowPointers rows, params::PointAtCopies(values[0], budget_));
    ASSIGN_OR_RETURN(values.emplace_back(), params::DigestRows(rows, budget_, pool_));
  }
  ASSIGN_OR_RETURN(values[0], params::ConvertIn(budget_, values[0], train.dtype));
  return absl::OkStatus();
}

absl::StatusOr<Change> ParameterReader::PrepareUses(std::span<const ParameterPtr> targets,
                                                    std::vector<Found> found, bool in_parallel) {
  std::map<DeclaredParameter*, std::vector<RowUse>> by_table;
  for (size_t i = 0; i < found.size(); ++i) {
    if (!LeavesTrace(*targets[i], found[i].absent)) continue;
    by_table[targets[i].get()].push_back({found[i].ids, found[i].absent});
  }
  const std::vector uses(by_table.begin(), by_table.end());
  const auto prepare = [&](int64_t i) {
    const DeclaredParameter& table = *uses[i].first;
    auto record = table.parameter()->PrepareUse(uses[i].second, pool_);
    if (!record.ok()) record = Annotate(record.status(), "look up ", Quote(table.name()));
    return record;
  };
  ASSIGN_OR_RETURN(auto records, commit_point_.PrepareEach(in_parallel ? &pool_ : nullptr,
                                                           std::ssize(uses), prepare));
  if (records.empty()) return Change();
  // The records point into `found`, whose elements stay where they are when it is moved.
  return [this, found = std::move(found), records = std::move(records), in_parallel] {
    CommitEach(records, pool_, in_parallel);
  };
}

}  // namespace sluice
