#pragma once

#include <map>
#include <vector>

#include "server/commit_point.h"
#include "server/monitor/telemetry.h"
#include "server/store/variables.h"
#include "server/workers.h"

namespace sluice {

// A gradient that has passed its parameter's Check.
struct Contribution {
  ParameterPtr target;
  Variable gradient;
};

// What one trainer has pushed of a synchronous step.
struct Share {
  std::vector<Contribution> contributions;
  // The memory that applying them touches, at most.
  uint64_t bytes = 0;
  int64_t samples = 0;
  bool ended = false;
};

// Applies gradients to parameters, through the commit point. It has threads of its own, so that no
// number of readers can keep a step waiting for one. Thread-safe.
//
// Both ways to apply prepare every parameter's update before they commit any. So they fail only
// for memory, and have then changed nothing. `count` runs as part of the commit, so that a
// checkpoint sees the gradients both applied and counted, or neither.
class Applier {
 public:
  // `pool` shares the work of one update with the thread that began it.
  Applier(int threads, Backlog& backlog, ThreadPool& pool, CommitPoint& commit_point,
          Variables& variables, Telemetry& telemetry);

  // Call ApplyStep and ApplyPush from a task that these run.
  Workers& workers() { return workers_; }

  // One optimizer step on the mean of the shares, weighted by their samples and summed by rank.
  absl::Status ApplyStep(uint64_t step, std::map<int, Share> shares,
                         absl::FunctionRef<void()> count);
  // One push by itself, outside synchronous mode.
  absl::Status ApplyPush(UpdateKind kind, std::vector<Contribution> contributions,
                         absl::FunctionRef<void()> count);

 private:
  // The gradients of each parameter. All who lock several parameters do so in this map's order.
  using Batch = std::map<ParameterPtr, std::vector<Gradient>>;

  absl::Status Apply(CommitPoint::Extent extent, UpdateKind kind, Batch batch,
                     absl::FunctionRef<void()> count);

  ThreadPool& pool_;
  CommitPoint& commit_point_;
  Variables& variables_;
  Telemetry& telemetry_;
  Workers workers_;
};

}  // namespace sluice
