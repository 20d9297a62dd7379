#pragma once

#include <functional>
#include <map>
#include <string>

#include "server/fluid/engine_adapter.h"
#include "server/session/wait_queue.h"

namespace sluice::fluid {

// Fluid's synchronous loop. Its barriers do not say who sent them, so a step is counted out here
// and reaches the engine whole. Thread-safe, and a waiting call holds no thread.
//
//   fetching --every fetch barrier--> sending --every batch barrier--> applying --> fetching
class Phases {
 public:
  struct Slot {
    Variable gradient;
    // Fluid adds up the gradients of a distributed table, where it averages all others.
    bool summed = false;
  };
  // For each trainer that has not completed, by rank: its gradients, by parameter.
  using Shares = std::map<int, std::map<std::string, Slot>>;
  using ApplyStep = std::function<void(Shares, StatusCallback done)>;

  enum class Signal { kRead, kFetchBarrier, kBatchBarrier, kComplete };

  // Stop `timer` before destroying this.
  Phases(int trainers, Timer& timer, ApplyStep apply);

  // Holds a gradient for the coming step. One that is sent again replaces the first.
  absl::Status Hold(int rank, const std::string& parameter, Slot slot);

  // Waits for the phase that `signal` belongs to, counts it, and calls `done`. Only kComplete uses
  // `rank`.
  void Pass(Signal signal, int rank, Deadline deadline, StatusCallback done);

  void Close(const absl::Status& why) { waiting_.Close(why); }

 private:
  enum class Phase { kFetching, kSending, kApplying };

  void Try(Signal signal, const CallPtr& call);
  bool MustWait(Signal signal, int rank) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Count(Signal signal, int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status GiveUp(Signal signal, const Call& call);
  // Moves to the next phase if nobody is missing from this one.
  void Advance();
  void StepApplied(const absl::Status& status);

  const ApplyStep apply_;
  WaitQueue waiting_;

  Mutex mutex_;
  Phase phase_ ABSL_GUARDED_BY(mutex_) = Phase::kFetching;
  Shares shares_ ABSL_GUARDED_BY(mutex_);
  // Of the kind that ends this phase.
  size_t barriers_ ABSL_GUARDED_BY(mutex_) = 0;
  // Batch barriers that wait for the sending phase. Their trainers have nothing left to fetch.
  size_t early_barriers_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t step_ ABSL_GUARDED_BY(mutex_) = 1;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::fluid
