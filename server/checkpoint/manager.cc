#include "server/checkpoint/manager.h"

#include <utility>

#include "core/log.h"
#include "core/status.h"

namespace sluice::checkpoint {
namespace {

// Nothing wakes the thread when a client's hold or save request expires, so it looks by itself.
constexpr absl::Duration kLookEvery = absl::Milliseconds(500);
constexpr absl::Duration kLookForNewerEvery = absl::Milliseconds(200);

}  // namespace

CheckpointManager::CheckpointManager(const EngineParts& engine)
    : backlog_(engine.backlog),
      index_(engine.index),
      follows_(FollowsCheckpoints(engine.options)),
      folder_(engine.options.checkpoint_dir, engine.options.server_index,
              engine.cluster != 0 ? engine.instance : 0),
      saver_(
          engine, folder_, [this] { WakeThread(); },
          [this] {
            RETURN_IF_ERROR(CheckStillPrimary());
            return restorer_.ConfirmClaim();
          }),
      restorer_(engine, folder_, saver_, [this] { WakeThread(); }),
      runs_(engine, folder_, saver_, restorer_, [this] { WakeThread(); }),
      follower_(engine.budget, folder_, restorer_) {
  engine.commit_point.set_listener([this] {
    if (schedule().IsDue()) WakeThread();
  });
}

absl::Status CheckpointManager::Open(Restorer::Install install) {
  if (!follows_) RETURN_IF_ERROR(folder_.Prepare());
  RETURN_IF_ERROR(restorer_.Open(std::move(install)));
  thread_ = std::thread([this] { Work(); });
  return absl::OkStatus();
}

void CheckpointManager::TakeOver(Restorer::Install install,
                                 const sluice::v1::CopyState::Checkpoints& state,
                                 JobImage restored_job, uint64_t term) {
  FileNames origin;
  for (const std::string& text : state.origin()) {
    if (const std::optional<FileName> name = FileName::Parse(text)) origin.push_back(*name);
  }
  if (const absl::Status status = folder_.TakeOver(index_.get(), term); !status.ok())
    LogWarning(std::string(status.message()));
  restorer_.TakeOver(std::move(install), std::move(origin));
  saver_.TakeOver(state, std::move(restored_job));
  thread_ = std::thread([this] { Work(); });
}

absl::Status CheckpointManager::ExportLive(sluice::v1::CopyState::Checkpoints& state,
                                           JobImage& restored_job) const {
  if (!restorer_.holds_share()) return Unavailable("a checkpoint is being restored");
  for (const FileName& file : restorer_.origin()) state.add_origin(file.ToString());
  saver_.ExportLive(state, restored_job);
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
  // A later primary has all that this one has acknowledged, and saves that itself.
  return CheckStillPrimary().ok() ? status : absl::OkStatus();
}

absl::Status CheckpointManager::CheckStillPrimary() const {
  return resigned_ ? Unavailable("another server has taken over") : folder_.fence().Check();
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
