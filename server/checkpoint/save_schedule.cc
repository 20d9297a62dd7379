#include "server/checkpoint/save_schedule.h"

#include <algorithm>

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::checkpoint {
namespace {

using Phase = sluice::v1::Checkpoint;

constexpr char kSaveTopic[] = "\nsave";
// A client that dies between its two rounds stops the job for this long.
constexpr absl::Duration kLongestHold = absl::Seconds(10);

absl::Status SlowDisk(const Call& late) {
  return DeadlineExceeded("the checkpoint is not on disk after ", FormatSeconds(late.timeout));
}

}  // namespace

bool SaveSchedule::IsDue() const {
  return next_wanted_ != kNever && engine_.progress() >= next_wanted_;
}

void SaveSchedule::Serve(const CallPtr& call, const CheckpointCommand& command) {
  if (command.phase == Phase::AWAIT) return AwaitDisk(call, command.save, true);
  if (engine_.job.trainers_hold_state() && call->caller.rank < 0) {
    return call->Finish(
        FailedPrecondition("the trainers hold state of their own, so only they can take a ",
                           "checkpoint of this job"));
  }
  AfterEdits(call, engine_.edit_gate.AdmitCheckpoint(),
             [this, &command](const CallPtr& ready, const EditGate::Pass& pass) {
               HoldOrRequest(ready, command, pass);
             });
}

void SaveSchedule::AfterEdits(const CallPtr& call, const EditGate::Pass& pass,
                              const WithPass& serve) {
  auto again = [=, this](const CallPtr& woken) { AfterEdits(woken, pass, serve); };
  if (engine_.edit_gate.AwaitEdits(call, again)) serve(call, pass);
}

void SaveSchedule::HoldOrRequest(const CallPtr& call, const CheckpointCommand& command,
                                 const EditGate::Pass& pass) {
  const auto request =
      std::make_shared<SaveRequest>(SaveRequest{engine_.synchronous() ? command.step : 0, true,
                                                call->deadline, command.save, command.full, pass});
  uint64_t reached = 0;
  {
    MutexLock lock(mutex_);
    const StepHold here = engine_.steps.HoldAtCurrentStep();
    if (engine_.synchronous()) reached = here->last_applied;
    client_holds_.erase(call->caller.client);
    if (command.phase == Phase::HOLD) {
      client_holds_[call->caller.client] = {here, pass, After(kLongestHold)};
      call->reply.response.set_save(names_.UnusedAgain(reached));
    } else if (reached <= request->step) {
      AddRequest(request);
    }
  }
  if (command.phase == Phase::HOLD) {
    call->reply.response.set_step(reached);
    return call->Finish();
  }
  if (reached > request->step) {
    // A new primary does not have the hold.
    call->reply.response.set_busy(engine_.cluster != 0);
    return call->Finish(Unavailable("the job went on past step ", request->step, "; ask again"));
  }
  AwaitSnapshot(call, request);
}

void SaveSchedule::SaveThenFinish(const CallPtr& call) {
  AfterEdits(call, engine_.edit_gate.AdmitCheckpoint(),
             [this](const CallPtr& ready, const EditGate::Pass& pass) {
               const auto request = std::make_shared<SaveRequest>(SaveRequest{
                   .step = engine_.progress(), .deadline = ready->deadline, .pass = pass});
               {
                 MutexLock lock(mutex_);
                 AddRequest(request);
               }
               AwaitSnapshot(ready, request);
             });
}

void SaveSchedule::AddRequest(const std::shared_ptr<SaveRequest>& request) {
  request->hold = engine_.steps.Hold({.last_applied = request->step});
  requests_.push_back(request);
  UpdateNextWanted();
  wake_();
}

void SaveSchedule::AwaitSnapshot(const CallPtr& call, const std::shared_ptr<SaveRequest>& request) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    if (!request->save) {
      auto again = [this, request](const CallPtr& woken) { AwaitSnapshot(woken, request); };
      auto explain = [step = request->step, this](const Call& late) {
        if (!engine_.synchronous() || engine_.steps.applied() >= step) return SlowDisk(late);
        return DeadlineExceeded("step ", step, " did not end in ", FormatSeconds(late.timeout),
                                ", so it cannot be saved; `sluice status` shows who is missing");
      };
      status = engine_.waiting.Park(kSaveTopic, {call, again, explain});
      if (status.ok()) return;
    }
  }
  if (!status.ok()) return call->Finish(status);
  if (!request->forced) return AwaitDisk(call, *request->save, false);
  call->reply.response.set_save(*request->save);
  call->Finish();
}

void SaveSchedule::AwaitDisk(const CallPtr& call, uint64_t save, bool reports_error) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    if (save != kNever && first_ != 0 && (save < first_ || save > begun_)) {
      call->reply.response.set_busy(true);
      status = Unavailable("another server has taken over during the checkpoint");
    } else if (save > begun_) {
      status = Aborted("the server restarted, or returned to a checkpoint, during this one");
    } else if (save > ended_) {
      auto again = [=, this](const CallPtr& woken) { AwaitDisk(woken, save, reports_error); };
      status = engine_.waiting.Park(kSaveTopic, {call, again, SlowDisk});
      if (status.ok()) return;
    } else if (save > last_good_ && reports_error) {
      status = error_;
    }
  }
  call->Finish(status);
}

void SaveSchedule::ScheduleAfter(uint64_t progress) {
  const uint64_t every = engine_.options.checkpoint_every;
  const bool never = every == 0 || progress / every >= kNever / every - 1;
  scheduled_ = never ? kNever : (progress / every + 1) * every;
  scheduled_hold_ = engine_.steps.Hold({.last_applied = scheduled_});
}

void SaveSchedule::UpdateNextWanted() {
  uint64_t next = scheduled_;
  for (const auto& request : requests_) next = std::min(next, request->step);
  next_wanted_ = next;
}

SaveSchedule::Due SaveSchedule::Choose(uint64_t progress) {
  MutexLock lock(mutex_);
  Due due = {.wanted = progress >= scheduled_};
  // Every server must write the same names, so each gets a save of its own, the lowest first.
  for (const std::shared_ptr<SaveRequest>& request : requests_) {
    if (!request->forced || request->step > progress) continue;
    due.forced = std::min(due.forced.value_or(kNever), progress >= scheduled_ ? 0 : request->again);
  }
  for (const std::shared_ptr<SaveRequest>& request : requests_) {
    request->ready =
        request->step <= progress && (!request->forced || request->again == due.forced);
    if (request->step <= progress && !request->ready) wake_();
    due.wanted |= request->ready;
    due.full |= request->ready && request->full;
  }
  due.last_save = due.forced ? last_good_ : ended_;
  return due;
}

uint64_t SaveSchedule::BeginSave() {
  MutexLock lock(mutex_);
  return ++begun_;
}

void SaveSchedule::LetGo(uint64_t progress, uint64_t save) {
  {
    MutexLock lock(mutex_);
    const Clock::time_point now = Clock::now();
    if (progress >= scheduled_) ScheduleAfter(progress);
    std::erase_if(client_holds_, [&](const auto& entry) { return entry.second.until < now; });
    std::erase_if(requests_, [&](const std::shared_ptr<SaveRequest>& request) {
      if (request->ready) request->save = save;
      if (!request->ready && request->deadline >= now) return false;
      request->hold = nullptr;
      request->pass = nullptr;
      return true;
    });
    UpdateNextWanted();
  }
  engine_.waiting.Wake(kSaveTopic);
}

void SaveSchedule::EndSave(uint64_t save, const absl::Status& status) {
  {
    MutexLock lock(mutex_);
    ended_ = save;
    error_ = status;
    if (status.ok()) last_good_ = save;
  }
  engine_.waiting.Wake(kSaveTopic);
}

void SaveSchedule::Begin() {
  MutexLock lock(mutex_);
  ScheduleAfter(engine_.progress());
  client_holds_.clear();
  // No save has this number, so those who wait learn that the job has returned to a checkpoint.
  for (const std::shared_ptr<SaveRequest>& request : std::exchange(requests_, {})) {
    request->save = kNever;
    request->hold = nullptr;
    request->pass = nullptr;
  }
  UpdateNextWanted();
}

void SaveSchedule::TakeOver() {
  MutexLock lock(mutex_);
  // No save of an earlier primary has a number that this one will use.
  first_ = begun_ = ended_ = RandomId() >> 2;
  ScheduleAfter(engine_.progress());
}

}  // namespace sluice::checkpoint
