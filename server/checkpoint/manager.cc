#include "server/checkpoint/manager.h"

#include <utility>

#include "core/status.h"

namespace sluice::checkpoint {
namespace {

// Nothing wakes the thread when a client's hold or save request expires, so it looks by itself.
constexpr absl::Duration kLookEvery = absl::Milliseconds(500);
constexpr absl::Duration kLookForNewerEvery = absl::Milliseconds(200);

}  // namespace

CheckpointManager::CheckpointManager(const EngineParts& engine)
    : backlog_(engine.backlog),
      follows_(FollowsCheckpoints(engine.options)),
      folder_(engine.options.checkpoint_dir),
      saver_(
          engine, folder_, [this] { WakeThread(); }, [this] { return restorer_.ConfirmClaim(); }),
      restorer_(engine, folder_, saver_, [this] { WakeThread(); }),
      runs_(engine, folder_, saver_, restorer_, [this] { WakeThread(); }),
      follower_(engine.budget, folder_, restorer_) {
  engine.commit_point.set_listener([this] {
    if (saver_.IsDue()) WakeThread();
  });
}

absl::Status CheckpointManager::Open(Restorer::Install install) {
  if (!follows_) RETURN_IF_ERROR(folder_.Prepare());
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
      const Deadline next = After(follows_ ? kLookForNewerEvery : kLookEvery);
      while (!woken_ && !stopped_ && changed_.WaitUntil(mutex_, next)) {
      }
      if (stopped_) return;
      woken_ = false;
    }
    restorer_.RetryLock();
    if (!follows_) restorer_.LeaveDamagedCheckpoint();
    restorer_.RestoreForWaitingCalls();
    follows_ ? follower_.Poll() : saver_.Poll(restorer_.claimed_index());
    runs_.ServeWaitingCalls();
  }
}

}  // namespace sluice::checkpoint
