#include "server/training/edit_service.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

constexpr char kReachTopic[] = "\nreach";
// An edit waits for one step at most, and for the snapshot of that.
constexpr absl::Duration kLookForStepEvery = absl::Milliseconds(1);
constexpr uint64_t kScanBytes = 12 * kMiB;
constexpr size_t kMostReservedEdits = 4096;

absl::Status GivenUp() {
  return Aborted("the server has given the edit up: it restarted, or lost sight of this client");
}

absl::Status ReadDenseState(const DeclaredParameter& parameter, uint32_t array, Reply& reply) {
  const DenseSnapshot part = parameter.dense()->Snapshot();
  RETURN_IF_ERROR(params::CheckArray(params::LayoutFor(part.optimizer, 1), array));
  reply.values.push_back({parameter.name(), part.state[array - 1]});
  return absl::OkStatus();
}

}  // namespace

void EditService::Serve(const CallPtr& call, EditCommand& command) {
  const Key key = {call->caller.client, command.ticket};
  switch (command.phase) {
    case v1::Edit::APPLY:
      return call->Finish(Apply(*call, command));
    case v1::Edit::RESERVE:
      return call->Finish(Reserve(*call, command));
    case v1::Edit::REACH:
      return Reach(call, command);
    case v1::Edit::COMMIT:
      return call->Finish(Commit(*call, key));
    default:
      Cancel(key, call->deadline);
      return call->Finish();
  }
}

absl::Status EditService::Apply(Call& call, EditCommand& command) {
  ASSIGN_OR_RETURN(const auto edit, Edit::Check(with_.edits, std::move(command), call.caller));
  return edit->Commit(call);
}

absl::Status EditService::Reserve(Call& call, EditCommand& command) {
  const Key key = {call.caller.client, command.ticket};
  Reserved reserved = {.until = call.deadline, .memory = call.memory};
  CommitPoint& commit_point = with_.edits.commit_point;
  Journal& journal = commit_point.journal();
  // Backups must find the same parameters.
  const CommitPoint::Locks same_names =
      journal.leads() ? commit_point.Lock(CommitPoint::Extent::kNames) : CommitPoint::Locks();
  ASSIGN_OR_RETURN(reserved.edit, Edit::Check(with_.edits, std::move(command), call.caller));
  const absl::Status room = reserved.edit->Reserve();
  // A backup cannot refuse what its primary has promised.
  if (!MemoryBudget::Spending::current().promised) RETURN_IF_ERROR(room);
  v1::Response& response = call.reply.response;
  for (const ParameterPtr& target : reserved.edit->targets()) {
    *response.add_placements() = target->Locate();
  }
  if (with_.holds_steps) {
    reserved.pass = with_.gate.AdmitEdit();
    response.set_busy(reserved.pass == nullptr);
    if (response.busy()) return Unavailable("the servers are still agreeing on a checkpoint");
    reserved.hold = with_.steps.HoldAtCurrentStep();
    response.set_step(reserved.hold->last_applied);
    response.set_run(with_.run());
  }
  MutexLock lock(mutex_);
  if (reserved_.size() >= kMostReservedEdits) {
    return ResourceExhausted(reserved_.size(), " edits are under way, which is the server's limit");
  }
  if (reserved_.contains(key)) return GivenUp();
  if (journal.enabled()) {
    journal.WriteCalls(std::array{&call});
    journal.NoteAnswers(std::array{&call});
    reserved.on_backups = {&journal, [key](Journal* of) { of->CancelEdit(key.first, key.second); }};
  }
  reserved_.emplace(key, std::move(reserved));
  return absl::OkStatus();
}

void EditService::Reach(const CallPtr& call, const EditCommand& command) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    const auto found = reserved_.find({call->caller.client, command.ticket});
    if (found == reserved_.end() || found->second.hold == nullptr) {
      status = GivenUp();
    } else if (found->second.hold->last_applied < command.step) {
      found->second.hold = with_.steps.Hold({.last_applied = command.step});
    }
  }
  if (status.ok() && (with_.steps.applied() < command.step || with_.save_is_due())) {
    auto again = [this, &command](const CallPtr& woken) { Reach(woken, command); };
    auto explain = [step = command.step](const Call& late) {
      return DeadlineExceeded("step ", step, " was not applied and saved in ",
                              FormatSeconds(late.timeout), "; `sluice status` shows why");
    };
    status = with_.waiting.Park(kReachTopic, {call, again, explain, After(kLookForStepEvery)});
    if (status.ok()) return;
  }
  call->Finish(status);
}

absl::Status EditService::Commit(Call& call, const Key& key) {
  ReservedEdits::node_type taken;
  {
    MutexLock lock(mutex_);
    taken = reserved_.extract(key);
  }
  return taken && taken.mapped().edit != nullptr ? taken.mapped().edit->Commit(call) : GivenUp();
}

void EditService::Cancel(const Key& key, Deadline until) {
  ReservedEdits::node_type freed_after_the_lock;
  MutexLock lock(mutex_);
  freed_after_the_lock = reserved_.extract(key);
  // Its RESERVE may still be on its way.
  if (!freed_after_the_lock && reserved_.size() < kMostReservedEdits / 2) {
    reserved_[key].until = std::min(until, After(absl::Seconds(10)));
  }
}

void EditService::ReleaseIf(absl::FunctionRef<bool(const Key&, const Reserved&)> matches) {
  ReservedEdits freed_after_the_lock;
  MutexLock lock(mutex_);
  for (auto next = reserved_.begin(); next != reserved_.end();) {
    const auto entry = next++;
    if (matches(entry->first, entry->second)) freed_after_the_lock.insert(reserved_.extract(entry));
  }
}

void EditService::Release(uint64_t client) {
  ReleaseIf([client](const Key& key, const Reserved&) { return key.first == client; });
}

void EditService::ReleaseExpired() {
  ReleaseIf([now = Clock::now()](const Key&, const Reserved& edit) { return edit.until < now; });
}

void EditService::ReleaseAll() {
  ReleaseIf([](const Key&, const Reserved&) { return true; });
}

absl::StatusOr<std::shared_ptr<Table>> EditService::FindTable(const std::string& name) const {
  ASSIGN_OR_RETURN(const ParameterPtr found, with_.edits.variables.FindParameter(name));
  if (!found->is_table()) return InvalidArgument("it is a dense parameter, not a table");
  return found->table();
}

void EditService::Serve(const CallPtr& call, ScanCommand& scan) {
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const ParameterPtr found, with_.edits.variables.FindParameter(scan.name));
    call->reply.response.set_step(found->parameter()->optimizer_steps());
    if (!found->is_table() && scan.array > 0)
      return ReadDenseState(*found, scan.array, call->reply);
    ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, FindTable(scan.name));
    ASSIGN_OR_RETURN(SelectedRows rows, table->Scan(scan.position, kScanBytes, scan.array));
    call->reply.values.push_back({scan.name, std::move(rows)});
    if (scan.position.done()) return absl::OkStatus();
    v1::Scan& next = *call->reply.response.mutable_next();
    next.set_shard(scan.position.shard);
    if (scan.position.after) next.set_after(*scan.position.after);
    return absl::OkStatus();
  }();
  call->Finish(Annotate(status, "scan ", Quote(scan.name)));
}

void EditService::Serve(const CallPtr& call, FindRowsCommand& find) {
  const absl::Status status = [&] {
    ASSIGN_OR_RETURN(const std::shared_ptr<Table> table, FindTable(find.name));
    ASSIGN_OR_RETURN(LoDTensor found, table->HasRows(find.ids.span<const int64_t>()));
    call->reply.values.push_back({find.name, std::move(found)});
    return absl::OkStatus();
  }();
  call->Finish(Annotate(status, "find rows of ", Quote(find.name)));
}

}  // namespace sluice
