#pragma once

#include "server/commit_point.h"
#include "server/server_index.h"
#include "server/server_options.h"
#include "server/store/store.h"
#include "server/training/edit_service.h"
#include "server/training/job_recovery.h"

namespace sluice::checkpoint {

// What a checkpoint is taken of, and restored into.
struct EngineParts {
  bool synchronous() const { return TrainsSynchronously(options); }
  // What --checkpoint-every counts: steps, or in a plain store, changes.
  uint64_t progress() const { return options.trainers > 0 ? job.progress() : store.changes(); }

  const ServerOptions& options;
  const MemoryBudget& budget;
  SettledIndex& index;
  Backlog& backlog;
  WaitQueue& waiting;
  CommitPoint& commit_point;
  Store& store;
  Applier& applier;
  StepCoordinator& steps;
  JobRecovery& job;
  EditGate& edit_gate;
  EditService& edits;
  Telemetry& telemetry;
  // ClusterMap.id, or 0.
  uint64_t cluster = 0;
  // Welcome.instance.
  uint64_t instance = 0;
};

}  // namespace sluice::checkpoint
