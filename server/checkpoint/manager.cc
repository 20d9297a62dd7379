#include "server/checkpoint/manager.h"

#include <utility>

#include "core/status.h"

namespace sluice::checkpoint {
namespace {

// Nothing wakes the thread when a client's hold or save request expires, so it looks by itself.
constexpr absl::Duration kLookEvery = absl::Milliseconds(500);

}  // namespace

CheckpointManager::CheckpointManager(const EngineParts& engine)
    : backlog_(engine.backlog),
      folder_(engine.options.checkpoint_dir),
      saver_(engine, folder_, [this] { WakeThread(); }),
      restorer_(engine, folder_, saver_, [this] { WakeThread(); }),
      runs_(engine, folder_, saver_, restorer_, [this] { WakeThread(); }) {
  engine.commit_point.set_listener([this] {
    if (saver_.IsDue()) WakeThread();
  });
}

absl::Status CheckpointManager::Open(Restorer::Install install) {
  ASSIGN_OR_RETURN(folder_id_, folder_.Prepare());
  RETURN_IF_ERROR(restorer_.Open(std::move(install)));
  thread_ = std::thread([this] { Work(); });
  return absl::OkStatus();
}

absl::Status CheckpointManager::Close(const absl::Status& why) {
  if (!restorer_.Close(why)) return absl::OkStatus();
  StopThread();
  // A step, or a call that was woken, may still be with a worker.
  backlog_.AwaitEmpty();
  const ServerIndex server = restorer_.claimed_index();
  absl::Status status = server.known() ? saver_.SaveFinal(server) : absl::OkStatus();
  restorer_.ReleaseClaim();
  return status;
}

void CheckpointManager::WakeThread() {
  MutexLock lock(mutex_);
  woken_ = true;
  changed_.NotifyOne();
}

void CheckpointManager::StopThread() {
  {
    MutexLock lock(mutex_);
    stopped_ = true;
    changed_.NotifyOne();
  }
  if (thread_.joinable()) thread_.join();
}

void CheckpointManager::Work() {
  while (true) {
    {
      MutexLock lock(mutex_);
      const Deadline next = After(kLookEvery);
      while (!woken_ && !stopped_ && changed_.WaitUntil(mutex_, next)) {
      }
      if (stopped_) return;
      woken_ = false;
    }
    restorer_.RetryLock();
    restorer_.RestoreForWaitingCalls();
    saver_.Poll(restorer_.claimed_index());
    runs_.ServeWaitingCalls();
  }
}

}  // namespace sluice::checkpoint
