#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <shared_mutex>

#include "server/checkpoint/restore.h"
#include "server/checkpoint/snapshot.h"
#include "server/store/uploads.h"
#include "server/training/steps.h"

namespace sluice::checkpoint {

// What a checkpoint is taken of, and restored into.
struct EngineParts {
  const ServerOptions& options;
  const MemoryBudget& budget;
  std::shared_mutex& weights;
  WaitQueue& room;
  Store& store;
  Uploads& uploads;
  Steps& steps;
  SettledIndex& seat;
  Telemetry& telemetry;
};

// Decides when to save, and saves. A synchronous job stops at each step that is due until its
// snapshot is taken, so all servers save the same step, however slow their disks are.
//
// Thread-safe, but the methods marked "worker" belong to one thread, which `poke` wakes.
class Saver {
 public:
  Saver(const EngineParts& engine, const Folder& folder, std::function<void()> poke);

  // Finishes or parks a Checkpoint call.
  void Serve(const CallPtr& call);
  // Finishes the call once what has changed is on disk, or could not be written.
  void SaveThenFinish(const CallPtr& call);
  void NoteChange() { ++changes_; }
  // Whether the worker has a scheduled save to make, outside synchronous mode.
  bool IsDue() const;
  void Report(sluice::v1::ServerStatus::Checkpoints& status) const;

  // Worker: saves if the schedule or a request says so.
  void Poll(ServerIndex seat);
  // Worker: saves, if it may and anything has changed.
  absl::Status SaveChanges(ServerIndex seat);
  // Worker: the name that the next save of a synchronous job would have.
  PartName NameOfStep(ServerIndex seat) const;
  // Worker: the engine now holds `restored`.
  void Begin(const Restored& restored, ServerIndex seat);

 private:
  // A call that waits for a snapshot.
  struct SaveRequest {
    uint64_t step = 0;
    // If not, a save that finds nothing changed is left out.
    bool insists = false;
    Deadline deadline;
    uint64_t again = 0;  // As in PartName.
    // The worker found its step reached, before taking the snapshot.
    bool ready = false;
    // The save that grants it, once its snapshot is taken.
    std::optional<uint64_t> save;
  };
  struct Hold {
    uint64_t step;
    Deadline until;
  };
  // Changes whenever the state does.
  using Stamp = std::pair<uint64_t, uint64_t>;

  bool in_step() const;
  uint64_t Progress() const;
  uint64_t NextDue(uint64_t progress) const;
  Stamp StampNow() const { return {changes_, Progress()}; }

  absl::Status CheckRequest(const Call& call) const;
  void AwaitSnapshot(const CallPtr& call, const std::shared_ptr<SaveRequest>& wish);
  void AwaitDisk(const CallPtr& call, uint64_t save);
  // Sets how far the steps may go. Call Steps::Advance after releasing the lock.
  void SetCeiling() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Gives the wishes that are ready their save, and lets the steps go on from `step`.
  void Grant(uint64_t step, uint64_t save);

  bool HasChangesToSave() const;
  absl::Status Save(ServerIndex seat);
  absl::StatusOr<Snapshot> TakeSnapshot();
  uint64_t RunOfFiles() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsLastNamed(uint64_t step) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<PartName> ChooseName(uint64_t step, ServerIndex seat);
  absl::Status Write(Snapshot snapshot, const PartName& name);

  const EngineParts engine_;
  const Folder& folder_;
  const std::function<void()> poke_;
  std::atomic<uint64_t> changes_ = 0;
  std::atomic<uint64_t> due_;

  // The worker's own.
  std::optional<Stamp> saved_;
  bool lacks_part_ = false;
  // A plain store carries a job's progress along.
  JobImage restored_job_;

  mutable Mutex mutex_;
  std::map<uint64_t, Hold> holds_ ABSL_GUARDED_BY(mutex_);  // By client.
  std::vector<std::shared_ptr<SaveRequest>> wishes_ ABSL_GUARDED_BY(mutex_);
  // For a synchronous job that saves before its trainers have come.
  uint64_t idle_run_ ABSL_GUARDED_BY(mutex_) = 1;
  std::optional<PartName> last_named_ ABSL_GUARDED_BY(mutex_);
  // Saves count from 1.
  uint64_t begun_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ended_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t last_good_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  sluice::v1::ServerStatus::Checkpoints report_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> newest_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::checkpoint
