#pragma once

#include "server/training/step_coordinator.h"

namespace sluice {

// Saves the trainers' progress for a checkpoint, returns the job to one, and tells a trainer that
// comes back where it stands. Thread-safe.
class JobRecovery {
 public:
  JobRecovery(JobState& job, StepCoordinator& steps, WaitQueue& waiting, const Variables& variables)
      : job_(job), steps_(steps), waiting_(waiting), variables_(variables) {}

  // Carries out an ENTER or a REPLAY, and in any phase puts the caller's state in the reply.
  absl::Status Resume(Call& call, const ResumeCommand& resume);

  uint64_t run() const;
  // Whether a trainer of this run has state that the servers lack, such as weights of its own.
  bool trainers_hold_state() const;
  // Whether every trainer has finished, and all that they pushed has applied.
  bool has_ended() const;
  // Synchronous steps applied. In the other modes, the mean of the trainers' own steps.
  uint64_t progress() const;

  // Requires the commit point's Extent::kEverything.
  JobImage Export() const;

  // For a backup: the job and the journal at one moment. It returns what Journal::Export does, and
  // requires the commit point's Extent::kEverything.
  std::vector<RecordPtr> ExportLive(v1::CopyState& state) const;
  // On a backup, which applies no step by itself from the first of these until the second.
  void ImportLive(const v1::CopyState& state);
  void TakeOver();

  // A return to a checkpoint is these three calls, from one thread.

  // Drops the open step, and fails the calls of the trainers that entered the run, now and later.
  void LeaveRun();
  // Requires the commit point's Extent::kEverything.
  void Restore(const JobImage& job);
  void BeginRun(uint64_t run);

  // For a server that stops: waits for the open step if it can still end, and lets no trainer learn
  // that it did. So no other server of the job can get further than this one.
  void FinishOpenStep(Deadline deadline);

 private:
  std::string FindObstacle(const Membership::Trainer& trainer, const ResumeCommand& resume) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(job_.mutex);

  JobState& job_;
  StepCoordinator& steps_;
  WaitQueue& waiting_;
  const Variables& variables_;
  StepHold until_restored_;
  StepHold until_stopped_;

  uint64_t first_step_of_run_ ABSL_GUARDED_BY(job_.mutex) = 0;
  bool trainers_hold_state_ ABSL_GUARDED_BY(job_.mutex) = false;
};

}  // namespace sluice
