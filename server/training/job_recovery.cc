#include "server/training/job_recovery.h"

#include <algorithm>

#include "core/status.h"
#include "server/training/job_journal.h"

namespace sluice {

absl::Status JobRecovery::Resume(Call& call, const ResumeCommand& resume) {
  MutexLock lock(job_.mutex);
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, job_.AdmitInAnyRun(call.caller));
  // The last push of the rank's earlier client counts if it has begun to apply.
  while (trainer->applying > 0) job_.changed.WaitUntil(job_.mutex, After(absl::Milliseconds(10)));
  // The answer counts a step that the trainer has ended, so the backups must have that step.
  while (job_.journal.leads() && job_.rule.applying())
    job_.changed.WaitUntil(job_.mutex, After(absl::Milliseconds(1)));
  JournalShare(job_, call.caller.rank);
  if (resume.phase == v1::Resume::ENTER || resume.phase == v1::Resume::REPLAY)
    job_.journal.WriteCalls(std::array{&call});
  auto& state = *call.reply.response.mutable_standing();
  state.set_run(job_.run);
  state.set_fresh(job_.rule.applied() == first_step_of_run_ && !trainer->stepped &&
                  job_.failure.ok());
  state.set_steps(trainer->work.steps);
  state.set_position(trainer->work.position);
  state.set_obstacle(FindObstacle(*trainer, resume));
  if (resume.phase == v1::Resume::ENTER && resume.run == job_.run) {
    trainer->run = job_.run;
    trainers_hold_state_ |= resume.local_state;
  } else if (resume.phase == v1::Resume::REPLAY && !job_.rule.synchronous()) {
    // The servers may have placed a newcomer differently, but none has a step of it to skip.
    if (trainer->newcomer) trainer->work.steps = resume.steps;
    trainer->replay_steps = trainer->work.steps - std::min(trainer->work.steps, resume.steps);
    trainer->replay_pushes = trainer->work.open_pushes;
  }
  return absl::OkStatus();
}

std::string JobRecovery::FindObstacle(const Membership::Trainer& trainer,
                                      const ResumeCommand& resume) const {
  if (!job_.failure.ok()) return std::string(job_.failure.message());
  if (resume.local_state && trainer.stepped) return "the trainer's own state is gone";
  if (trainer.repeats && !trainer.finished && variables_.counts_sightings() &&
      !job_.options.checkpoint_dir.empty()) {
    return "the trainer's lookups would count twice towards admit_after";
  }
  return "";
}

uint64_t JobRecovery::run() const {
  MutexLock lock(job_.mutex);
  return job_.run;
}

bool JobRecovery::trainers_hold_state() const {
  MutexLock lock(job_.mutex);
  return trainers_hold_state_;
}

bool JobRecovery::has_ended() const {
  MutexLock lock(job_.mutex);
  return job_.completed();
}

uint64_t JobRecovery::progress() const {
  MutexLock lock(job_.mutex);
  return job_.rule.synchronous() ? job_.rule.applied() : job_.members.mean_steps();
}

JobImage JobRecovery::Export() const {
  MutexLock lock(job_.mutex);
  return job_.members.Export();
}

std::vector<RecordPtr> JobRecovery::ExportLive(v1::CopyState& state) const {
  MutexLock lock(job_.mutex);
  v1::CopyState::Job& job = *state.mutable_job();
  job_.members.ExportLive(job);
  job.set_run(job_.run);
  job.set_first_step_of_run(first_step_of_run_);
  job.set_trainers_hold_state(trainers_hold_state_);
  return job_.journal.Export(state);
}

void JobRecovery::ImportLive(const v1::CopyState& state) {
  until_restored_ = steps_.Hold({.last_applied = 0});
  MutexLock lock(job_.mutex);
  job_.members.ImportLive(state.job());
  job_.run = state.job().run();
  first_step_of_run_ = state.job().first_step_of_run();
  trainers_hold_state_ = state.job().trainers_hold_state();
  job_.journal.Import(state);
}

void JobRecovery::TakeOver() {
  {
    MutexLock lock(job_.mutex);
    job_.members.AwaitAll();
  }
  until_restored_ = nullptr;
}

void JobRecovery::LeaveRun() {
  until_restored_ = steps_.Hold({.last_applied = 0});
  {
    MutexLock lock(job_.mutex);
    job_.run = 0;
    job_.shares.clear();
    while (job_.rule.applying()) job_.changed.Wait(job_.mutex);
  }
  waiting_.Fail([](const Call& call) { return call.in_run; }, JobState::RunHasEnded());
}

void JobRecovery::Restore(const JobImage& job) {
  {
    MutexLock lock(job_.mutex);
    job_.members.Restore(job);
    job_.failure = absl::OkStatus();
    first_step_of_run_ = job_.rule.applied();
    trainers_hold_state_ = false;
  }
  until_restored_ = nullptr;
}

void JobRecovery::BeginRun(uint64_t run) {
  MutexLock lock(job_.mutex);
  job_.run = run;
}

void JobRecovery::FinishOpenStep(Deadline deadline) {
  until_stopped_ = steps_.HoldAt(
      [](const StepRule& rule) { return StepRule::Limit{.trainers_wait_at = rule.applied() + 1}; });
  const uint64_t last = until_stopped_->trainers_wait_at;
  MutexLock lock(job_.mutex);
  while (job_.rule.applied() < last && job_.failure.ok() && job_.members.CanEnd(last) &&
         job_.changed.WaitUntil(job_.mutex, deadline)) {
  }
}

}  // namespace sluice
