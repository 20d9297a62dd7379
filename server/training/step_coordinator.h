#pragma once

#include <memory>
#include <optional>

#include "server/session/wait_queue.h"
#include "server/training/step_stream.h"

namespace sluice {

// Keeps the job from passing a StepRule::Limit until it is dropped, which is safe under any lock
// but the job's. This is the one way to hold steps.
using StepHold = std::shared_ptr<const StepRule::Limit>;

// Carries out what the step rule decides: parks the trainers that must wait, has the applier apply
// what is due, and wakes those who may then go on. Thread-safe.
class StepCoordinator {
 public:
  StepCoordinator(JobState& job, StepStream& stream, Applier& applier, CommitPoint& commit_point,
                  WaitQueue& waiting, Telemetry& telemetry);

  // Whether the caller may read or push now: the synchronous step that it ended has applied, or it
  // is within the staleness bound. If not, the call has failed, or is parked until `again`.
  bool MayGoOn(const CallPtr& call, const WaitQueue::Resume& again);
  // Calls `next` once the step `call->at_step` has applied, or as soon as the job pauses at the
  // step that the call has `seen`. It holds no step, so a reader cannot delay the job.
  void AwaitStep(const CallPtr& call, const WaitQueue::Resume& next,
                 std::optional<uint64_t> seen = {});

  // Takes the gradients of a call that may go on, and applies what is then due. Call it from
  // a task of the applier's workers.
  absl::Status Push(const Call& call, Share share);
  absl::Status Finish(Call& call);
  // Calls `next` once the job has completed.
  void AwaitTrainers(const CallPtr& call, const WaitQueue::Resume& next);

  StepHold Hold(StepRule::Limit limit);
  // The same for a limit that depends on where the job stands, with no step in between.
  StepHold HoldAt(absl::FunctionRef<StepRule::Limit(const StepRule&)> choose);
  // Holds the job at the synchronous step that is applying, or else at the last one.
  StepHold HoldAtCurrentStep();

  // Applies the synchronous step if it is due, and wakes whoever can go on. Call it after changing
  // the job's state, with no lock held.
  void Advance();

  // Synchronous steps applied. It cannot change while the commit point is locked for parameters.
  uint64_t applied() const;
  // How many of the commit point's changes were a trainer's Finish.
  uint64_t finishes() const { return finishes_; }

 private:
  absl::StatusOr<Membership::Trainer*> AdmitPush(const Caller& caller)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(job_.mutex);
  absl::Status AddToStep(const Call& call, const TrainCommand& train, Share share);
  absl::Status ApplyAtOnce(const Call& call, const TrainCommand& train, Share share);
  void ApplyDueStep();
  void EndApply(const absl::Status& status);

  JobState& job_;
  StepStream& stream_;
  Applier& applier_;
  CommitPoint& commit_point_;
  WaitQueue& waiting_;
  Telemetry& telemetry_;
  std::atomic<uint64_t> finishes_ = 0;
};

}  // namespace sluice
