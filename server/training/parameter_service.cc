#include "server/training/parameter_service.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "core/thread/parallel.h"
#include "params/sum.h"

namespace sluice {
namespace {

TrainCommand& TrainOf(const CallPtr& call) { return std::get<TrainCommand>(call->command); }

absl::Status NotDeclaredYet(const char* verb, const std::string& name) {
  return FailedPrecondition(verb, Quote(name),
                            ": it was imported and has no optimizer yet; declare it first");
}

uint64_t BytesTouchedBy(const TrainCommand::Push& push, const DeclaredParameter& target) {
  const uint64_t spreading = push.ids.numel() * (4 * sizeof(float) * target.row_width() + 256);
  return spreading + target.parameter()->BytesTouchedByUpdate(push.value);
}

// Checks a gradient, and turns that of bags into that of their ids.
absl::Status CheckPush(TrainCommand::Push& push, const DeclaredParameter& target, bool known_finite,
                       const MemoryBudget& budget, ThreadPool& pool) {
  if (push.bags) {
    const LoDTensor given = std::get<LoDTensor>(push.value);
    RETURN_IF_ERROR(push.bags->Check(push.ids.numel()));
    RETURN_IF_ERROR(params::CheckElements(given, {&pool}));
    ASSIGN_OR_RETURN(const LoDTensor rows, params::ConvertIn(budget, given, DType::kFloat32));
    ASSIGN_OR_RETURN(push.value, params::SpreadGradient(*push.bags, push.ids.span<int64_t>(), rows,
                                                        budget, pool));
    push.bags.reset();
    push.ids = {};
  }
  return target.parameter()->CheckOn(push.value, {&pool, known_finite});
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

absl::Status ParameterService::Redeclare(Call& call, DeclaredParameter& inherited,
                                         const v1::Declare& declaration) {
  RETURN_IF_ERROR(inherited.CheckShape(declaration));
  with_.variables.NoteDeclaration(declaration);
  return with_.commit_point.CommitCall(CommitPoint::Extent::kStep, call,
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
    RETURN_IF_ERROR(with_.commit_point.CommitCall(
        CommitPoint::Extent::kNames, *call, [&] { return with_.variables.PrepareAdd(created); }));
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
    if (parameter.awaits_declaration()) RETURN_IF_ERROR(Redeclare(*call, parameter, declaration));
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
    work.bytes += BytesTouchedBy(train.gradients[i], *(*targets)->gradients[i]);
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
  for (const TrainCommand::Push& gradient : train.gradients) {
    // With several servers, the declaration may have reached the others first.
    ASSIGN_OR_RETURN(ParameterPtr target,
                     FindTarget(call, "push ", gradient.name, call->caller.server_count > 1));
    if (target == nullptr) return nullptr;
    if (target->imported()) return NotDeclaredYet("push ", gradient.name);
    targets->gradients.push_back(std::move(target));
  }
  for (const TrainCommand::Lookup& lookup : train.lookups) {
    const std::string& name = lookup.name;
    ASSIGN_OR_RETURN(ParameterPtr target, FindTarget(call, "look up ", name, true));
    if (target == nullptr) return nullptr;
    if (target->imported() && !train.read_only) return NotDeclaredYet("look up ", name);
    if (absl::Status status = target->CheckIds(lookup.ids.span<int64_t>()); !status.ok()) {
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
  const absl::Status status = with_.steps.Push(*call, std::move(share));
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
  ThreadPool* const pool = Work{bytes}.is_short() || train.known_finite ? nullptr : &with_.pool;
  RETURN_IF_ERROR(RunTasks(pool, std::ssize(train.gradients), [&](int64_t i) {
    TrainCommand::Push& push = train.gradients[i];
    const absl::Status status =
        CheckPush(push, *targets.gradients[i], train.known_finite, with_.budget, with_.pool);
    return status.ok() ? status : Annotate(status, "push ", Quote(push.name));
  }));
  Share share{.bytes = bytes};
  share.contributions.reserve(train.gradients.size());
  for (size_t i = 0; i < train.gradients.size(); ++i) {
    share.contributions.push_back({targets.gradients[i], std::move(train.gradients[i].value)});
  }
  RETURN_IF_ERROR(with_.reserver.Reserve(caller, share));
  return share;
}

void ParameterService::StartRead(const CallPtr& call, const TargetsPtr& targets) {
  auto again = [this, targets](const CallPtr& woken) { StartRead(woken, targets); };
  if (!with_.steps.MayGoOn(call, again)) return;
  const TrainCommand& train = TrainOf(call);
  if (!train.dropped.ok()) return call->Finish(train.dropped);
  Work work = ParameterReader::WorkOf(train, *targets);
  // Sending copies the answer's first chunk, so the thread that ends a step leaves that to others.
  if (with_.trainers > 1 && train.end_step && train.dtype == DType::kFloat32) {
    for (const ParameterPtr& pulled : targets->pulls) work.bytes += pulled->parameter()->bytes();
  }
  call->RunOn(with_.workers, work, [this, call, targets] {
    call->Finish(
        with_.commit_point.Commit(CommitPoint::Extent::kUses, [&]() -> absl::StatusOr<Change> {
          // If the job has returned to a checkpoint since the call was woken, `targets` are out of
          // date.
          if (call->in_run) RETURN_IF_ERROR(with_.monitor.Admit(call->caller));
          call->reply.response.set_step(with_.steps.applied());
          return reader_.Prepare(*call, *targets);
        }));
  });
}

void ParameterService::Serve(const CallPtr& call, SetLearningRateCommand& command) {
  call->Finish(with_.commit_point.CommitCall(
      CommitPoint::Extent::kParameters, *call, [&]() -> absl::StatusOr<Change> {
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
