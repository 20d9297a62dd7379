#pragma once

#include <thread>

#include "server/checkpoint/follower.h"
#include "server/checkpoint/restorer.h"
#include "server/checkpoint/run_switcher.h"
#include "server/checkpoint/saver.h"

namespace sluice::checkpoint {

// Owns a server's checkpoint folder, and the one thread that reads and writes its files for the
// Saver, the Restorer, the RunSwitcher and the Follower. Thread-safe.
class CheckpointManager {
 public:
  explicit CheckpointManager(const EngineParts& engine);
  ~CheckpointManager() { StopThread(); }

  absl::Status Open(Restorer::Install install);
  // In place of Open, for a backup that becomes the primary of that term.
  void TakeOver(Restorer::Install install, const sluice::v1::CopyState::Checkpoints& state,
                JobImage restored_job, uint64_t term);
  // For a backup: what TakeOver needs. Fails while the engine is being restored.
  absl::Status ExportLive(sluice::v1::CopyState::Checkpoints& state, JobImage& restored_job) const;
  // Another server is the primary now, so no save begins any more.
  void Resign() { resigned_ = true; }
  // Refuses calls with `why` from now on, and saves what has changed.
  absl::Status Close(const absl::Status& why);

  void StopThread();

  // For a backup, which is not opened.
  absl::Status PrepareFolder() { return folder_.Prepare(); }
  // The same for all servers that share the folder.
  uint64_t folder_id() const { return folder_.id(); }
  SaveSchedule& schedule() { return saver_.schedule(); }
  void Report(sluice::v1::ServerStatus::Checkpoints& status) const {
    saver_.Report(status);
    if (follows_) status.set_error(std::string(follower_.error().message()));
  }
  Restorer& restorer() { return restorer_; }
  RunSwitcher& runs() { return runs_; }

 private:
  absl::Status CheckStillPrimary() const;
  void WakeThread();
  void Work();

  Backlog& backlog_;
  const SettledIndex& index_;
  const bool follows_;
  std::atomic<bool> resigned_ = false;
  Folder folder_;
  Saver saver_;
  Restorer restorer_;
  RunSwitcher runs_;
  Follower follower_;

  Mutex mutex_;
  CondVar changed_;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace sluice::checkpoint
