#pragma once

#include <atomic>
#include <map>
#include <vector>

#include "params/dense_shadow.h"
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

// One push, or all that one trainer has pushed of a synchronous step.
struct Share {
  struct Promise {
    // Keeps the table alive for `rows`.
    std::shared_ptr<Parameter> table;
    RowPromise rows;
  };

  // Takes over the gradients of a later push, and what they have reserved.
  void Append(Share later);

  std::vector<Contribution> contributions;
  // Both are empty if nothing was reserved, and applying may fail for memory.
  std::vector<Promise> promises;
  std::unique_ptr<MemoryBudget::Reservation> funds;
  // The memory that applying them touches, at most.
  uint64_t bytes = 0;
  int64_t samples = 0;
  bool ended = false;
  // The step is to apply nobody's gradients.
  bool vetoes = false;

  // Only on a primary: how many of the contributions the backups have, and the pushes that they
  // have not heard of.
  size_t journaled = 0;
  AppliedCalls::List unjournaled;
};

// What a trainer's gradients count for in a synchronous step.
inline float WeightOfShare(int64_t samples, double all_samples) {
  return static_cast<float>(static_cast<double>(samples) / all_samples);
}

// Applies gradients to parameters, through the commit point. It has threads of its own, so that no
// number of readers can keep a step waiting for one. Thread-safe.
//
// Both ways to apply prepare every parameter's update before they commit any. So they fail only
// for memory that was not reserved, and have then changed nothing. `count` runs as part of the
// commit, so that a checkpoint sees the gradients both applied and counted, or neither. On a
// primary, `entry` says what `count` does, and goes to the journal with the gradients.
class Applier {
 public:
  using Shadows = std::map<ParameterPtr, std::shared_ptr<DenseShadow>>;
  // The gradients of each parameter.
  using Batch = std::map<ParameterPtr, std::vector<Gradient>>;

  // `pool` shares the work of one update with the thread that began it.
  // A step waits up to `patience` for memory that trainers are about to let go of.
  Applier(int threads, absl::Duration patience, const MemoryBudget& budget, Backlog& backlog,
          ThreadPool& pool, CommitPoint& commit_point, Variables& variables, Telemetry& telemetry);

  // Call ApplyStep and ApplyPush from a task that these run.
  Workers& workers() { return workers_; }

  // One optimizer step on the mean of the shares, weighted by their samples and summed by rank.
  // It adopts those of `shadows` that have worked this very step out.
  absl::Status ApplyStep(uint64_t step, std::map<int, Share> shares, Shadows shadows,
                         v1::JournalEntry* entry, absl::FunctionRef<void()> count);
  // One push by itself, outside synchronous mode.
  absl::Status ApplyPush(UpdateKind kind, Share push, v1::JournalEntry* entry,
                         absl::FunctionRef<void()> count);
  // On a backup: the gradients of an entry that either of those has written.
  absl::Status Replay(UpdateKind kind, const JournalRecord& record,
                      absl::FunctionRef<void()> count);

  // From now on, a step fails rather than wait for memory.
  void StopWaiting() { stopped_ = true; }

  // Room for the copies that updates make of what a snapshot holds.
  MemoryBudget::Reservation& spare() { return spare_; }

 private:
  // Drops the shadows that have worked another step out.
  static void KeepMatching(Shadows& shadows, const Batch& batch);
  // Clears the gradients of each parameter that has a shadow, and drops all shadows.
  static std::vector<std::unique_ptr<PreparedChange>> PrepareToAdopt(Shadows& shadows,
                                                                     Batch& batch);
  // Sums each parameter's gradients, which spares the backups all but one trainer's worth.
  absl::Status Sum(Batch& batch, bool in_parallel);
  JournalRecord RecordOf(v1::JournalEntry entry, const Batch& batch);
  void KeepSightings();
  // Adds to `funds` what a step needs beyond what its pushes could foresee.
  absl::Status CompleteFunds(const Batch& batch, MemoryBudget::Reservation& funds);
  absl::Status Apply(CommitPoint::Extent extent, UpdateKind kind, Batch batch,
                     const Share& reserved, Shadows shadows, v1::JournalEntry* entry,
                     absl::FunctionRef<void()> count);

  const absl::Duration patience_;
  const MemoryBudget budget_;
  std::atomic<bool> stopped_ = false;
  ThreadPool& pool_;
  CommitPoint& commit_point_;
  Variables& variables_;
  Telemetry& telemetry_;
  MemoryBudget::Reservation spare_;
  Workers workers_;
};

}  // namespace sluice
