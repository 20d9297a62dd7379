#pragma once

#include "server/training/step_coordinator.h"

namespace sluice {

// Watches the trainers' connections and heartbeats, and decides when the job has failed or ended.
// Thread-safe.
class JobMonitor {
 public:
  JobMonitor(JobState& job, StepCoordinator& steps) : job_(job), steps_(steps) {}

  // A trainer's client has connected, or sent a heartbeat. Lets it in if it is new.
  absl::Status Heard(const Caller& caller);
  // Fails if the caller's client has been replaced, or its run has ended.
  absl::Status Admit(const Caller& caller);
  // `for_good` if it closed, and not merely lost its connection.
  void ClientGone(uint64_t client, bool for_good);

  // Gives up on trainers that are silent or too slow. `stalled` is how long this process itself
  // did not run, which is not held against them.
  void Sweep(absl::Duration stalled);

  // Whether the job has completed or failed, and no trainer is still connected.
  bool WaitForEnd(Deadline deadline);
  absl::Status failure() const;
  void Report(v1::ServerStatus& status) const;

 private:
  absl::Status FindFailure() ABSL_EXCLUSIVE_LOCKS_REQUIRED(job_.mutex);

  JobState& job_;
  StepCoordinator& steps_;
};

}  // namespace sluice
