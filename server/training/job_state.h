#pragma once

#include <map>

#include "server/training/applier.h"
#include "server/training/membership.h"
#include "server/training/step_rule.h"
#include "sluice/server.h"

namespace sluice {

// Where a training job stands, under one lock. StepCoordinator moves it on, JobMonitor watches its
// trainers, and JobRecovery saves it and returns it to a checkpoint.
struct JobState {
  JobState(const ServerOptions& server_options, Journal& journal_of_changes);

  // The caller's entry. Fails for a client that was replaced, or whose run has ended.
  absl::StatusOr<Membership::Trainer*> Admit(const Caller& caller)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  absl::StatusOr<Membership::Trainer*> AdmitInAnyRun(const Caller& caller)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Outside synchronous mode, steps go on without the trainer until it comes back.
  void Leave(Membership::Trainer& trainer) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);

  // Whether every trainer has finished, and all that they pushed has applied.
  bool completed() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex) {
    return members.all_done() && !rule.applying() && shares.empty();
  }
  // The error for a trainer that has waited this long for the step.
  absl::Status ExplainWait(absl::Duration waited) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex);
  static absl::Status RunHasEnded();
  UpdateKind kind_of_updates() const {
    return options.mode == Mode::kGeo ? UpdateKind::kAddDeltas : UpdateKind::kOptimizerStep;
  }

  const ServerOptions& options;
  // What does not pass the commit point is written to it under `mutex`.
  Journal& journal;

  mutable Mutex mutex;
  // Notified when a trainer comes or goes, the job ends, or the steps reach a hold.
  CondVar changed;
  StepRule rule ABSL_GUARDED_BY(mutex);
  Membership members ABSL_GUARDED_BY(mutex);
  // What each rank has pushed of the synchronous step that has not begun to apply.
  std::map<int, Share> shares ABSL_GUARDED_BY(mutex);
  absl::Status failure ABSL_GUARDED_BY(mutex);
  // A run is one stretch of a synchronous job, from its start or from a checkpoint. This is 0 until
  // the servers have agreed on one. Without checkpoints there is only run 1.
  uint64_t run ABSL_GUARDED_BY(mutex);
};

}  // namespace sluice
