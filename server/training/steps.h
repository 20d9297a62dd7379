#pragma once

#include <functional>
#include <map>
#include <memory>
#include <shared_mutex>
#include <vector>

#include "core/thread/thread_pool.h"
#include "server/monitor/telemetry.h"
#include "server/session/wait_queue.h"
#include "server/store/store.h"
#include "server/training/membership.h"

namespace sluice {

// A gradient that has passed its parameter's Check.
struct Contribution {
  std::shared_ptr<DeclaredParameter> target;
  Variable gradient;
};

// The rules of the job's mode: when gradients apply, and when a trainer may go on. Thread-safe.
class Steps {
 public:
  using Next = std::function<void(const CallPtr&)>;

  Steps(const ServerOptions& options, WaitQueue& room, Store& store, std::shared_mutex& weights,
        ThreadPool& pool, Telemetry& telemetry);

  // A trainer's client has connected.
  absl::Status Join(const Caller& caller);
  void Heard(const Caller& caller);
  // `for_good` if it closed, and not merely lost its connection.
  void ClientGone(uint64_t client, bool for_good);

  // Calls `next` once the caller may read or push: when the synchronous step that it ended has
  // applied, or when it is within the staleness bound. Otherwise finishes the call with an error.
  void WhenReady(const CallPtr& call, const Next& next);

  // Takes the gradients of a Train call that was found ready, and applies what is then due.
  absl::Status Push(Call& call, std::vector<Contribution> contributions);
  absl::Status Finish(const Caller& caller);
  // Calls `next` once every trainer has finished.
  void AwaitTrainers(const CallPtr& call, const Next& next);

  // Gives up on trainers that are silent or too slow. `stalled` is how long this process itself
  // did not run, which is not held against them.
  void Sweep(absl::Duration stalled);

  // Synchronous steps applied. Stable while the weights lock is held.
  uint64_t applied() const { return applied_; }
  // Whether every trainer has finished, or the job has failed, and no trainer is still connected.
  bool WaitForEnd(Deadline deadline);
  absl::Status failure() const;
  void Report(v1::ServerStatus& status) const;

  // For checkpoints and recovery. A run is one stretch of a synchronous job, from its start or
  // from a checkpoint. Without checkpoints there is only run 1.

  struct RunState {
    // 0 until the servers have agreed on one.
    uint64_t run = 0;
    bool trainers_hold_state = false;
  };

  // Answers a Resume call with the caller's standing, after its ENTER or REPLAY.
  absl::Status Resume(Call& call);
  RunState run_state() const;
  // Drops the open step, and fails the calls of trainers that entered the run, now and later.
  void LeaveRun();
  // Requires LeaveRun.
  void Restore(const JobImage& job);
  void BeginRun(uint64_t run);
  // Requires the weights lock, held exclusively.
  absl::StatusOr<JobImage> Export() const;
  // Steps applied; outside synchronous mode, for each trainer expected.
  uint64_t progress() const;
  // A table counts lookups towards admission.
  void CountSightings() { counts_sightings_ = true; }

  // No synchronous step after `step` applies. After raising it, call Advance with no lock held.
  void SetCeiling(uint64_t step);
  // Lowers it to the step that is applying, or else the last one, and returns that.
  uint64_t LowerCeiling();
  // Called with no lock held when the step at the ceiling has applied. Set it before any call.
  void set_at_ceiling(std::function<void()> callback) { at_ceiling_ = std::move(callback); }
  // While paused, trainers wait and no step begins.
  void Pause(bool paused);
  // Waits for the open step if it can still end, and lets no trainer learn that it did. So no
  // server of the job can get further than this one.
  void FinishOpenStep(Deadline deadline);

  // Applies the synchronous step if it is complete, and wakes whoever can now go on.
  void Advance();

 private:
  static constexpr char kStepTopic[] = "\nstep";

  // One trainer's share of the open synchronous step.
  struct Share {
    std::vector<Contribution> contributions;
    int64_t samples = 0;
    bool ended = false;
  };

  absl::StatusOr<Membership::Trainer*> Admit(const Caller& caller)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Membership::Trainer*> AdmitInAnyRun(const Caller& caller)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static absl::Status Returned();
  bool HeldByCheckpoint() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool MustWait(const Membership::Trainer& trainer) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status ExplainWait(absl::Duration waited) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status FindFailure() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::StatusOr<Membership::Trainer*> AdmitPush(const Caller& caller)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status AddShare(const Call& call, std::vector<Contribution> contributions);
  absl::Status ApplyStep(std::map<int, Share> shares);
  absl::Status ApplyNow(const Call& call, std::vector<Contribution> contributions);

  const ServerOptions options_;
  WaitQueue& waiting_;
  Store& store_;
  std::shared_mutex& weights_;
  ThreadPool& pool_;
  Telemetry& telemetry_;
  std::atomic<uint64_t> applied_ = 0;
  std::atomic<bool> torn_ = false;  // A step failed halfway.
  std::atomic<bool> counts_sightings_ = false;
  std::function<void()> at_ceiling_;

  mutable Mutex mutex_;
  CondVar roster_changed_;
  Membership roster_ ABSL_GUARDED_BY(mutex_);
  std::map<int, Share> shares_ ABSL_GUARDED_BY(mutex_);  // By rank.
  bool applying_ ABSL_GUARDED_BY(mutex_) = false;
  // The step that waiting trainers were last woken for.
  uint64_t released_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);

  uint64_t run_ ABSL_GUARDED_BY(mutex_);
  uint64_t first_step_ ABSL_GUARDED_BY(mutex_) = 0;  // Of the run.
  uint64_t applying_step_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ceiling_ ABSL_GUARDED_BY(mutex_) = UINT64_MAX;
  uint64_t last_step_ ABSL_GUARDED_BY(mutex_) = UINT64_MAX;
  bool paused_ ABSL_GUARDED_BY(mutex_) = false;
  bool trainers_hold_state_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sluice
