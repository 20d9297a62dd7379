// What checkpoints and returning trainers need of the steps.

#include <algorithm>

#include "core/status.h"
#include "server/training/steps.h"

namespace sluice {

absl::Status Steps::Resume(Call& call) {
  const v1::Resume& resume = call.request.resume();
  MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, AdmitInAnyRun(call.caller));
  // The earlier incarnation's last push counts if it has begun to apply.
  while (trainer->applying > 0) roster_changed_.WaitUntil(mutex_, After(absl::Milliseconds(1)));
  v1::Standing& standing = *call.reply.response.mutable_standing();
  standing.set_run(run_);
  standing.set_fresh(applied_ == first_step_ && !trainer->stepped && failure_.ok());
  standing.set_steps(trainer->work.steps);
  standing.set_position(trainer->work.position);
  if (!failure_.ok()) {
    standing.set_obstacle(std::string(failure_.message()));
  } else if (resume.local_state() && trainer->stepped) {
    standing.set_obstacle("the trainer's own state is gone");
  } else if (trainer->repeats && !trainer->finished && counts_sightings_ &&
             !options_.checkpoint_dir.empty()) {
    standing.set_obstacle("the trainer's lookups would count twice towards admit_after");
  }
  if (resume.phase() == v1::Resume::ENTER && resume.run() == run_) {
    trainer->run = run_;
    trainers_hold_state_ |= resume.local_state();
  } else if (resume.phase() == v1::Resume::REPLAY && options_.mode != Mode::kSync) {
    trainer->replay_steps = trainer->work.steps - std::min(trainer->work.steps, resume.steps());
    trainer->replay_pushes = trainer->work.open_pushes;
  }
  return absl::OkStatus();
}

Steps::RunState Steps::run_state() const {
  MutexLock lock(mutex_);
  return {.run = run_, .trainers_hold_state = trainers_hold_state_};
}

void Steps::LeaveRun() {
  {
    MutexLock lock(mutex_);
    run_ = 0;
    shares_.clear();
    ceiling_ = 0;
    while (applying_) roster_changed_.Wait(mutex_);
  }
  waiting_.Fail([](const Call& call) { return call.caller.rank >= 0 && call.caller.in_run; },
                Returned());
}

void Steps::Restore(const JobImage& job) {
  MutexLock lock(mutex_);
  roster_.Restore(job);
  first_step_ = options_.mode == Mode::kSync ? job.step : 0;
  applied_ = first_step_;
  released_ = roster_.slowest();
  failure_ = absl::OkStatus();
  torn_ = trainers_hold_state_ = false;
}

void Steps::BeginRun(uint64_t run) {
  MutexLock lock(mutex_);
  run_ = run;
}

absl::StatusOr<JobImage> Steps::Export() const {
  if (torn_) return FailedPrecondition("a step was applied only in part");
  MutexLock lock(mutex_);
  return roster_.Export(applied_);
}

uint64_t Steps::progress() const {
  if (options_.mode == Mode::kSync) return applied_;
  MutexLock lock(mutex_);
  return roster_.mean_steps();
}

void Steps::SetCeiling(uint64_t step) {
  MutexLock lock(mutex_);
  ceiling_ = step;
}

uint64_t Steps::LowerCeiling() {
  MutexLock lock(mutex_);
  const uint64_t reached = applying_ ? applying_step_ : applied_.load();
  ceiling_ = std::min(ceiling_, reached);
  return reached;
}

void Steps::Pause(bool paused) {
  {
    MutexLock lock(mutex_);
    paused_ = paused;
  }
  if (paused) return;
  Advance();
  waiting_.Wake(kStepTopic);
}

void Steps::FinishOpenStep(Deadline deadline) {
  MutexLock lock(mutex_);
  last_step_ = applied_ + 1;
  while (applied_ < last_step_ && failure_.ok() && roster_.CanEnd(last_step_) &&
         roster_changed_.WaitUntil(mutex_, deadline)) {
  }
}

}  // namespace sluice
