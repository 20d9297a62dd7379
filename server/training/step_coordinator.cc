#include "server/training/step_coordinator.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "server/training/job_journal.h"

namespace sluice {
namespace {

constexpr char kStepTopic[] = "\nstep";
constexpr char kEndTopic[] = "\nend";
// The servers of a job whose steps take longer than this agree nearly all of the time.
constexpr absl::Duration kLongestStepToAwait = absl::Milliseconds(200);

Work WorkOfStep(const std::map<int, Share>& shares) {
  Work work{.locks_parameters = true};
  for (const auto& [rank, share] : shares) work.bytes += share.bytes;
  return work;
}

}  // namespace

StepCoordinator::StepCoordinator(JobState& job, StepStream& stream, Applier& applier,
                                 CommitPoint& commit_point, WaitQueue& waiting,
                                 Telemetry& telemetry)
    : job_(job),
      stream_(stream),
      applier_(applier),
      commit_point_(commit_point),
      waiting_(waiting),
      telemetry_(telemetry) {}

bool StepCoordinator::MayGoOn(const CallPtr& call, const WaitQueue::Resume& again) {
  if (call->caller.rank < 0) return true;
  absl::Status status;
  {
    MutexLock lock(job_.mutex);
    const absl::StatusOr<Membership::Trainer*> admitted = job_.Admit(call->caller);
    status = job_.failure.ok() ? admitted.status() : job_.failure;
    Membership::Trainer* trainer = status.ok() ? *admitted : nullptr;
    if (trainer != nullptr && job_.rule.MustWait(trainer->rank(), trainer->replay_steps > 0)) {
      auto explain = [this](const Call& late) {
        MutexLock explaining(job_.mutex);
        // The error says that the gradients were taken.
        JournalShare(job_, late.caller.rank);
        return job_.ExplainWait(late.timeout);
      };
      status = waiting_.Park(kStepTopic, {call, again, explain});
      if (status.ok() && !trainer->waiting_since) trainer->waiting_since = Clock::now();
      if (status.ok()) return false;
    } else if (trainer != nullptr && trainer->waiting_since) {
      telemetry_.Waited(*trainer->waiting_since, call->caller);
      trainer->waited += Since(*std::exchange(trainer->waiting_since, std::nullopt));
    }
  }
  if (!status.ok()) call->Finish(status);
  return status.ok();
}

void StepCoordinator::AwaitStep(const CallPtr& call, const WaitQueue::Resume& next,
                                std::optional<uint64_t> seen) {
  {
    MutexLock lock(job_.mutex);
    const uint64_t applied = job_.rule.applied();
    // Just before the deadline the read goes ahead, so that its client can say what it waited for.
    const Deadline until =
        std::min(After(kLongestStepToAwait), call->deadline - std::chrono::milliseconds(1));
    if (applied < call->at_step && applied != seen && job_.failure.ok() && Clock::now() < until) {
      auto again = [=, this](const CallPtr& woken) { AwaitStep(woken, next, applied); };
      if (waiting_.Park(kStepTopic, {call, again, nullptr, until}).ok()) return;
    }
  }
  call->at_step = 0;
  next(call);
}

absl::Status StepCoordinator::Push(const Call& call, Share share) {
  const auto& train = std::get<TrainCommand>(call.command);
  RETURN_IF_ERROR(job_.options.mode == Mode::kSync ? AddToStep(call, train, std::move(share))
                                                   : ApplyAtOnce(call, train, std::move(share)));
  if (train.end_step) Advance();
  return absl::OkStatus();
}

absl::StatusOr<Membership::Trainer*> StepCoordinator::AdmitPush(const Caller& caller) {
  RETURN_IF_ERROR(job_.failure);
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, job_.Admit(caller));
  if (!trainer->finished) return trainer;
  return FailedPrecondition("trainer ", caller.rank, " has finished, and cannot push");
}

absl::Status StepCoordinator::AddToStep(const Call& call, const TrainCommand& train, Share share) {
  const Caller& caller = call.caller;
  // It is freed after the lock.
  Share withdrawn;
  MutexLock lock(job_.mutex);
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, AdmitPush(caller));
  if (job_.rule.trainer(caller.rank).steps > job_.rule.applied()) {
    return FailedPrecondition("trainer ", caller.rank, " has already ended this step");
  }
  Share& whole = job_.shares[caller.rank];
  if (train.withdraws != v1::Train::NOTHING) std::swap(whole, withdrawn);
  whole.vetoes |= withdrawn.vetoes || train.withdraws == v1::Train::WHOLE_STEP;
  whole.Append(std::move(share));
  whole.samples = train.samples;
  whole.ended = train.end_step;
  if (train.end_step) job_.members.EndStep(*trainer, train.position);
  JournalPush(job_, call, whole);
  // A trainer that has taken everything back may finish.
  if (!whole.ended && !whole.vetoes && whole.contributions.empty()) job_.shares.erase(caller.rank);
  return absl::OkStatus();
}

absl::Status StepCoordinator::ApplyAtOnce(const Call& call, const TrainCommand& train,
                                          Share share) {
  const Caller& caller = call.caller;
  if (train.withdraws != v1::Train::NOTHING) {
    return FailedPrecondition("only a synchronous job can take gradients back");
  }
  std::optional<v1::JournalEntry> entry = EntryOfPush(job_, call);
  Membership::Trainer* trainer = nullptr;
  {
    MutexLock lock(job_.mutex);
    ASSIGN_OR_RETURN(trainer, AdmitPush(caller));
    if (trainer->SkipsReplayed(train.end_step)) {
      if (!entry) return absl::OkStatus();
      entry->mutable_push()->set_skipped(true);
      job_.journal.Write(*std::move(entry));
      return absl::OkStatus();
    }
    ++trainer->applying;
  }
  absl::Status status =
      applier_.ApplyPush(job_.kind_of_updates(), std::move(share), entry ? &*entry : nullptr, [&] {
        MutexLock lock(job_.mutex);
        job_.members.CountPush(*trainer, train.end_step, train.position);
      });
  MutexLock lock(job_.mutex);
  // The rank's next client may be waiting to learn whether this push counts.
  if (--trainer->applying == 0 && trainer->client != caller.client) job_.changed.NotifyAll();
  return status;
}

absl::Status StepCoordinator::Finish(Call& call) {
  const Caller& caller = call.caller;
  RETURN_IF_ERROR(commit_point_.CommitCall(
      CommitPoint::Extent::kParameters, call, [&]() -> absl::StatusOr<Change> {
        MutexLock lock(job_.mutex);
        RETURN_IF_ERROR(job_.failure);
        ASSIGN_OR_RETURN(Membership::Trainer * trainer, job_.Admit(caller));
        const auto share = job_.shares.find(caller.rank);
        if (share != job_.shares.end() && !share->second.ended) {
          return FailedPrecondition("trainer ", caller.rank, " has pushed gradients for step ",
                                    job_.rule.applied() + 1, "; end that step before finishing");
        }
        JournalShare(job_, caller.rank);
        return [this, trainer, &caller] {
          ++finishes_;
          MutexLock committing(job_.mutex);
          // A client that has taken the rank over meanwhile has not finished.
          if (trainer->client == caller.client) job_.members.Finish(*trainer);
          job_.changed.NotifyAll();
        };
      }));
  Advance();
  return absl::OkStatus();
}

void StepCoordinator::AwaitTrainers(const CallPtr& call, const WaitQueue::Resume& next) {
  absl::Status status;
  {
    MutexLock lock(job_.mutex);
    status = job_.failure;
    if (status.ok() && !job_.completed()) {
      auto again = [this, next](const CallPtr& woken) { AwaitTrainers(woken, next); };
      auto explain = [this](const Call& late) {
        MutexLock explaining(job_.mutex);
        return DeadlineExceeded("still training after ", FormatSeconds(late.timeout), ": ",
                                job_.members.Name(false));
      };
      status = waiting_.Park(kEndTopic, {call, again, explain});
      if (status.ok()) return;
    }
  }
  status.ok() ? next(call) : call->Finish(status);
}

StepHold StepCoordinator::Hold(StepRule::Limit limit) {
  return HoldAt([limit](const StepRule&) { return limit; });
}

StepHold StepCoordinator::HoldAtCurrentStep() {
  return HoldAt([](const StepRule& rule) {
    return StepRule::Limit{.last_applied = rule.applied() + rule.applying()};
  });
}

StepHold StepCoordinator::HoldAt(absl::FunctionRef<StepRule::Limit(const StepRule&)> choose) {
  MutexLock lock(job_.mutex);
  const StepRule::Limit limit = choose(job_.rule);
  auto release = [this, hold = job_.rule.AddHold(limit)](const StepRule::Limit* released) {
    delete released;
    {
      MutexLock releasing(job_.mutex);
      job_.rule.RemoveHold(hold);
    }
    applier_.workers().Post({}, [this] { Advance(); });
  };
  return {new StepRule::Limit(limit), release};
}

void StepCoordinator::Advance() {
  std::optional<Work> due;
  bool released = false;
  bool all_done = false;
  absl::Status failure;
  {
    MutexLock lock(job_.mutex);
    // The thread that applies the step advances again when it is done.
    if (job_.rule.applying()) return;
    failure = job_.failure;
    if (failure.ok() && job_.rule.step_is_due()) {
      due = WorkOfStep(job_.shares);
    } else {
      released = job_.rule.TakeRelease();
      all_done = job_.members.all_done();
    }
  }
  if (due) {
    return applier_.workers().Run(*due, [this] {
      ApplyDueStep();
      Advance();
    });
  }
  if (released || !failure.ok()) waiting_.Wake(kStepTopic);
  if (all_done || !failure.ok()) waiting_.Wake(kEndTopic);
  if (!failure.ok()) {
    waiting_.Fail([](const Call& call) { return call.traits.ends_with_job; }, failure);
  }
}

void StepCoordinator::ApplyDueStep() {
  std::map<int, Share> shares;
  uint64_t step = 0;
  std::optional<v1::JournalEntry> entry;
  {
    MutexLock lock(job_.mutex);
    // Another task may have been quicker, or a hold may have come.
    if (!job_.failure.ok() || !job_.rule.step_is_due()) return;
    job_.rule.BeginApply();
    step = job_.rule.applied() + 1;
    entry = EntryOfStep(job_, step);
    shares.swap(job_.shares);
  }
  const absl::Status status =
      applier_.ApplyStep(step, std::move(shares), stream_.TakeShadows(), entry ? &*entry : nullptr,
                         [this] { EndApply(absl::OkStatus()); });
  if (!status.ok()) EndApply(status);
}

void StepCoordinator::EndApply(const absl::Status& status) {
  MutexLock lock(job_.mutex);
  job_.rule.EndApply(status.ok());
  job_.failure.Update(status);
  if (!status.ok() || job_.rule.at_limit() || job_.members.all_done()) job_.changed.NotifyAll();
}

uint64_t StepCoordinator::applied() const {
  MutexLock lock(job_.mutex);
  return job_.rule.applied();
}

}  // namespace sluice
