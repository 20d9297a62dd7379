#include "server/training/parameter_service.h"

#include <map>
#include <utility>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/kernels.h"
#include "params/sum.h"

namespace sluice {
namespace {

// Probing for an id misses the cache about twice.
constexpr uint64_t kBytesPerProbe = 128;

TrainCommand& TrainOf(const CallPtr& call) { return std::get<TrainCommand>(call->command); }

absl::Status NotDeclaredYet(const char* verb, const std::string& name) {
  return FailedPrecondition(verb, Quote(name),
                            ": it was imported and has no optimizer yet; declare it first");
}

absl::StatusOr<LoDTensor> ConvertRows(LoDTensor rows, DType to, const MemoryBudget& budget) {
  if (rows.dtype() == to) return rows;
  ASSIGN_OR_RETURN(LoDTensor converted, params::AllocateIn(budget, to, rows.dims()));
  params::ConvertElements(rows.buffer().data(), rows.dtype(), rows.numel(),
                          converted.buffer().data(), to);
  return converted;
}

}  // namespace

void ParameterService::Serve(const CallPtr& call, DeclareCommand& declare) {
  const std::string& name = declare.declaration.name();
  // Taking other settings may copy a whole table, and reading the optimizer waits for an update.
  const ParameterPtr known = with_.variables.FindParameter(name).value_or(nullptr);
  const Work work = {known != nullptr && known->awaits_declaration() ? Work::kUnbounded : 0,
                     known != nullptr};
  call->RunOn(with_.workers, work, [this, call, &declare, &name] {
    const absl::StatusOr<bool> done = DeclareOrJoin(call, declare);
    if (!done.ok() || *done) call->Finish(Annotate(done.status(), "declare ", Quote(name)));
  });
}

absl::Status ParameterService::Redeclare(DeclaredParameter& inherited,
                                         const v1::Declare& declaration) {
  RETURN_IF_ERROR(inherited.CheckShape(declaration));
  with_.variables.NoteDeclaration(declaration);
  return with_.commit_point.Commit(CommitPoint::Extent::kStep,
                                   [&] { return inherited.PrepareRedeclare(declaration); });
}

absl::StatusOr<bool> ParameterService::DeclareOrJoin(const CallPtr& call, DeclareCommand& declare) {
  RETURN_IF_ERROR(with_.monitor.failure());
  const v1::Declare& declaration = declare.declaration;
  const std::string& name = declaration.name();
  const WaitQueue::Waiter waiter = {
      call, [this, &declare](const CallPtr& woken) { Serve(woken, declare); },
      [&name](const Call& late) {
        return DeadlineExceeded("trainer 0 did not declare ", Quote(name), " in ",
                                FormatSeconds(late.timeout));
      }};
  const bool creates = declaration.has_table() || !declare.values.empty();
  absl::StatusOr<ParameterPtr> found =
      with_.variables.FindParameter(name, creates ? nullptr : &waiter);
  if (absl::IsNotFound(found.status())) {
    ASSIGN_OR_RETURN(
        const ParameterPtr created,
        DeclaredParameter::Create(declaration, std::move(declare.values),
                                  std::max(1, call->caller.server_count), with_.budget));
    RETURN_IF_ERROR(with_.commit_point.Commit(CommitPoint::Extent::kNames,
                                              [&] { return with_.variables.PrepareAdd(created); }));
    with_.variables.WakeWaitersFor(name);
    // Another client may have been quicker.
    found = with_.variables.FindParameter(name);
  }
  RETURN_IF_ERROR(found.status());
  if (*found == nullptr) return false;
  DeclaredParameter& parameter = **found;
  if (declaration.imported()) {
    RETURN_IF_ERROR(parameter.CheckShape(declaration));
  } else {
    if (parameter.awaits_declaration()) RETURN_IF_ERROR(Redeclare(parameter, declaration));
    RETURN_IF_ERROR(parameter.CheckSame(declaration));
  }
  *call->reply.response.add_placements() = parameter.LocateWithOptimizer();
  call->reply.response.set_room(with_.reserver.Grant(call->caller, call->room));
  return true;
}

void ParameterService::Serve(const CallPtr& call, TrainCommand& train) {
  const absl::StatusOr<TargetsPtr> targets = Resolve(call, train);
  if (absl::IsNotFound(targets.status()) && train.pushes && LeaveOutDropped(train)) {
    return Serve(call, train);
  }
  if (!targets.ok()) return call->Finish(targets.status());
  if (*targets == nullptr) return;
  if (!train.pushes) return StartRead(call, *targets);
  Work work{.locks_parameters = true};
  for (size_t i = 0; i < train.gradients.size(); ++i) {
    work.bytes +=
        (*targets)->gradients[i]->parameter()->BytesTouchedByUpdate(train.gradients[i].value);
  }
  StartPush(call, *targets, work, nullptr);
}

bool ParameterService::LeaveOutDropped(TrainCommand& train) const {
  const auto is_dropped = [&](const std::string& name) {
    const absl::Status status = with_.variables.CheckNotDropped(name);
    train.dropped.Update(status);
    return !status.ok();
  };
  const auto names_dropped = [&](const auto& part) { return is_dropped(part.name); };
  const size_t left_out = std::erase_if(train.gradients, names_dropped) +
                          std::erase_if(train.lookups, names_dropped) +
                          std::erase_if(train.pulls, is_dropped);
  return left_out > 0;
}

absl::StatusOr<ParameterService::TargetsPtr> ParameterService::Resolve(const CallPtr& call,
                                                                       const TrainCommand& train) {
  auto targets = std::make_shared<Targets>();
  for (const NamedVariable& gradient : train.gradients) {
    // With several servers, the declaration may have reached the others first.
    ASSIGN_OR_RETURN(ParameterPtr target,
                     FindTarget(call, "push ", gradient.name, call->caller.server_count > 1));
    if (target == nullptr) return nullptr;
    if (target->imported()) return NotDeclaredYet("push ", gradient.name);
    targets->gradients.push_back(std::move(target));
  }
  for (const auto& [name, ids] : train.lookups) {
    ASSIGN_OR_RETURN(ParameterPtr target, FindTarget(call, "look up ", name, true));
    if (target == nullptr) return nullptr;
    if (target->imported() && !train.read_only) return NotDeclaredYet("look up ", name);
    if (absl::Status status = target->CheckIds(ids.span<int64_t>()); !status.ok()) {
      return Annotate(status, "look up ", Quote(name));
    }
    targets->lookups.push_back(std::move(target));
  }
  for (const std::string& name : train.pulls) {
    ASSIGN_OR_RETURN(ParameterPtr target, FindTarget(call, "pull ", name, true));
    if (target == nullptr) return nullptr;
    if (target->is_table()) {
      return InvalidArgument("pull ", Quote(name), ": it is a table; look up its rows by id");
    }
    targets->pulls.push_back(std::move(target));
  }
  return targets;
}

absl::StatusOr<ParameterPtr> ParameterService::FindTarget(const CallPtr& call, const char* verb,
                                                          const std::string& name, bool waits) {
  absl::StatusOr<ParameterPtr> found = with_.variables.FindParameter(name);
  if (absl::IsNotFound(found.status())) RETURN_IF_ERROR(with_.variables.CheckNotDropped(name));
  if (absl::IsNotFound(found.status()) && waits) {
    auto again = [this](const CallPtr& woken) {
      woken->RunOn(with_.workers, WorkOf(woken->command, 0),
                   [this, woken] { Serve(woken, TrainOf(woken)); });
    };
    auto explain = [&name](const Call& late) {
      return DeadlineExceeded("nobody declared ", Quote(name), " in ", FormatSeconds(late.timeout));
    };
    const WaitQueue::Waiter waiter = {call, again, explain};
    found = with_.variables.FindParameter(name, &waiter);
  }
  return found.ok() ? found : Annotate(found.status(), verb, Quote(name));
}

void ParameterService::StartPush(const CallPtr& call, const TargetsPtr& targets, Work work,
                                 const std::shared_ptr<Share>& reserved) {
  call->RunOn(with_.applier.workers(), work, [=, this] {
    // This is asked only now, so that a hold also stops the pushes that were queued before it.
    auto again = [this, targets, work, reserved](const CallPtr& woken) {
      StartPush(woken, targets, work, reserved);
    };
    if (!with_.steps.MayGoOn(call, again)) return;
    if (reserved != nullptr) return Push(call, targets, std::move(*reserved));
    TrainCommand& train = TrainOf(call);
    absl::StatusOr<Share> share = Reserve(call->caller, train, *targets, work.bytes);
    if (!share.ok()) return call->Finish(share.status());
    if (train.ticket == 0) return Push(call, targets, *std::move(share));
    held_.Hold(call, train.ticket,
               [this, targets, work, held = std::make_shared<Share>(*std::move(share))](
                   const CallPtr& woken) { StartPush(woken, targets, work, held); });
  });
}

void ParameterService::Push(const CallPtr& call, const TargetsPtr& targets, Share share) {
  const absl::Status status = with_.steps.Push(call->caller, TrainOf(call), std::move(share));
  if (!status.ok()) return call->Finish(status);
  call->reply.response.set_pushed(true);
  // In geo mode the trainer runs the optimizers, so it has to learn what others have set.
  for (const ParameterPtr& target : targets->gradients) {
    if (with_.mode != Mode::kGeo || target->optimizer_ticket() == 0) continue;
    *call->reply.response.add_placements() = target->LocateWithOptimizer();
  }
  call->reply.response.set_room(with_.reserver.Grant(call->caller, call->room));
  StartRead(call, targets);
}

absl::StatusOr<Share> ParameterService::Reserve(const Caller& caller, TrainCommand& train,
                                                const Targets& targets, uint64_t bytes) {
  Share share{.bytes = bytes};
  share.contributions.reserve(train.gradients.size());
  for (size_t i = 0; i < train.gradients.size(); ++i) {
    auto& [name, gradient] = train.gradients[i];
    const absl::Status status = targets.gradients[i]->parameter()->CheckOn(gradient, &with_.pool);
    if (!status.ok()) return Annotate(status, "push ", Quote(name));
    share.contributions.push_back({targets.gradients[i], std::move(gradient)});
  }
  RETURN_IF_ERROR(with_.reserver.Reserve(caller, share));
  return share;
}

void ParameterService::StartRead(const CallPtr& call, const TargetsPtr& targets) {
  auto again = [this, targets](const CallPtr& woken) { StartRead(woken, targets); };
  if (!with_.steps.MayGoOn(call, again)) return;
  const TrainCommand& train = TrainOf(call);
  if (!train.dropped.ok()) return call->Finish(train.dropped);
  Work work{.locks_parameters = true};
  // A float32 pull shares the parameter's memory, and only another type is converted.
  for (const ParameterPtr& pulled : targets->pulls) {
    if (train.dtype != DType::kFloat32) work.bytes += pulled->parameter()->bytes();
  }
  for (size_t i = 0; i < train.lookups.size(); ++i) {
    const uint64_t row_bytes = targets->lookups[i]->row_width() * sizeof(float);
    work.bytes += train.lookups[i].ids.numel() * (2 * row_bytes + kBytesPerProbe);
  }
  call->RunOn(with_.workers, work, [this, call, targets] {
    call->Finish(with_.commit_point.Commit(CommitPoint::Extent::kParameters,
                                           [&] { return PrepareRead(call, *targets); }));
  });
}

absl::StatusOr<Change> ParameterService::PrepareRead(const CallPtr& call, const Targets& targets) {
  // If the job has returned to a checkpoint since the call was woken, `targets` are out of date.
  if (call->in_run) RETURN_IF_ERROR(with_.monitor.Admit(call->caller));
  const TrainCommand& train = TrainOf(call);
  Reply& reply = call->reply;
  reply.response.set_step(with_.steps.applied());
  for (size_t i = 0; i < train.pulls.size(); ++i) {
    uint64_t steps = 0;
    ASSIGN_OR_RETURN(LoDTensor value, targets.pulls[i]->dense()->Read(train.dtype, &steps));
    reply.response.add_versions(DeclaredParameter::VersionAfter(steps));
    reply.values.push_back({train.pulls[i], std::move(value)});
  }
  std::vector<std::vector<int64_t>> absent(train.lookups.size());
  // In the order in which parameters are locked. See Applier::Batch.
  std::map<ParameterPtr, std::vector<RowUse>> uses;
  for (size_t i = 0; i < train.lookups.size(); ++i) {
    const auto& [name, ids] = train.lookups[i];
    const ParameterPtr& target = targets.lookups[i];
    uint64_t steps = 0;
    absl::StatusOr<LoDTensor> rows = target->parameter()->ReadRows(
        ids.span<int64_t>(), with_.pool, train.read_only ? nullptr : &absent[i], &steps);
    if (rows.ok()) rows = ConvertRows(*std::move(rows), train.dtype, with_.budget);
    if (!rows.ok()) return Annotate(rows.status(), "look up ", Quote(name));
    reply.response.add_versions(DeclaredParameter::VersionAfter(steps));
    reply.values.push_back({name, *std::move(rows)});
    if (!train.read_only) uses[target].push_back({ids.span<int64_t>(), absent[i]});
  }
  std::vector<std::unique_ptr<PreparedChange>> records;
  for (const auto& [target, lookups] : uses) {
    auto record = target->parameter()->PrepareUse(lookups, with_.pool);
    if (!record.ok()) return Annotate(record.status(), "look up ", Quote(target->name()));
    if (*record != nullptr) records.push_back(*std::move(record));
  }
  if (records.empty()) return Change();
  // The records point into `uses` and `absent`, whose elements stay where they are when moved.
  return [this, absent = std::move(absent), uses = std::move(uses), records = std::move(records)] {
    for (const std::unique_ptr<PreparedChange>& record : records) record->Commit(with_.pool);
  };
}

void ParameterService::Serve(const CallPtr& call, SetLearningRateCommand& command) {
  call->Finish(
      with_.commit_point.Commit(CommitPoint::Extent::kParameters, [&]() -> absl::StatusOr<Change> {
        std::vector<ParameterPtr> targets;
        if (command.names.empty()) targets = with_.variables.Parameters();
        for (const std::string& name : command.names) {
          absl::StatusOr<ParameterPtr> found = with_.variables.FindParameter(name);
          if (!found.ok()) {
            return Annotate(found.status(), "set the learning rate of ", Quote(name));
          }
          targets.push_back(*std::move(found));
        }
        return [targets = std::move(targets), lr = command.lr] {
          for (const ParameterPtr& target : targets) target->parameter()->SetLearningRate(lr);
        };
      }));
}

}  // namespace sluice
