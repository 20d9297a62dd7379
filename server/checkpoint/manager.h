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
  // Refuses calls with `why` from now on, and saves what has changed.
  absl::Status Close(const absl::Status& why);

  void StopThread();

  // The same for all servers that share the folder.
  uint64_t folder_id() const { return folder_.id(); }
  Saver& saver() { return saver_; }
  void Report(sluice::v1::ServerStatus::Checkpoints& status) const {
    saver_.Report(status);
    if (follows_) status.set_error(std::string(follower_.error().message()));
  }
  Restorer& restorer() { return restorer_; }
  RunSwitcher& runs() { return runs_; }

 private:
  void WakeThread();
  void Work();

  Backlog& backlog_;
  const bool follows_;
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
