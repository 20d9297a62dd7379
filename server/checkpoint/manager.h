#pragma once

#include <functional>
#include <optional>
#include <thread>

#include "server/checkpoint/saver.h"

namespace sluice::checkpoint {

// A server's checkpoints: restores its share, holds requests back meanwhile, brings a synchronous
// job's run about, and has the Saver save. All disk work is on one thread of its own. Thread-safe.
class CheckpointManager {
 public:
  // Puts what the server holds from its start into an empty engine.
  using Install = std::function<absl::Status()>;
  using Serve = std::function<void(const CallPtr&)>;

  explicit CheckpointManager(const EngineParts& engine);
  ~CheckpointManager();

  // Restores at once if the server's seat is known, or if a lone server wrote the checkpoint.
  absl::Status Open(Install install);
  uint64_t folder_id() const { return folder_id_; }
  Saver& saver() { return saver_; }
  const Saver& saver() const { return saver_; }

  // Calls `serve` when the server holds its share for this caller, or fails the call. `writes`
  // settles the seat, and claims it in the folder.
  void Admit(const CallPtr& call, bool writes, const Serve& serve);
  // Finishes or parks a Resume call that was admitted.
  void Resume(const CallPtr& call);

  // Refuses calls with `why` from now on, and saves what has changed.
  absl::Status Close(const absl::Status& why);

 private:
  static constexpr char kRunTopic[] = "\nrun";

  // Returns false if it parked the call.
  absl::StatusOr<bool> Enter(const CallPtr& call, bool writes, const Serve& serve);
  absl::StatusOr<ServerIndex> SeatFor(const Caller& caller, bool writes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Claim(ServerIndex seat) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Poke();

  // The worker's.
  void Work();
  void LoadForWaitingCalls(ServerIndex seat);
  // Replaces the engine's state with what `restore` gives, as `run`.
  absl::Status Load(ServerIndex seat, uint64_t run,
                    const std::function<absl::StatusOr<Restored>()>& restore);
  absl::Status ChangeRun(const sluice::v1::Resume& resume);
  absl::Status BeginRun(const sluice::v1::Resume& resume, ServerIndex seat);
  absl::Status FollowRun(const sluice::v1::Resume& resume, ServerIndex seat);
  absl::Status SaveBeforeLeaving(const sluice::v1::Resume& resume, ServerIndex seat);
  // Whether the engine still holds just `parts`, with no run begun.
  bool Holds(const PartNames& parts) const;

  void AnswerResume(const CallPtr& call);
  ServerIndex claimed_seat() const;

  const EngineParts engine_;
  const Folder folder_;
  Saver saver_;
  Install install_;
  uint64_t folder_id_ = 0;
  // How many servers wrote the checkpoint that was there at the start; 0 if there was none.
  int writers_ = 0;

  mutable Mutex mutex_;
  CondVar changed_;
  bool poked_ ABSL_GUARDED_BY(mutex_) = false;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status why_closed_ ABSL_GUARDED_BY(mutex_);
  bool loading_ ABSL_GUARDED_BY(mutex_) = false;
  // Whether the engine lacks its share, because restoring has not begun, has failed, or is due
  // again.
  bool empty_ ABSL_GUARDED_BY(mutex_) = false;
  int serving_ ABSL_GUARDED_BY(mutex_) = 0;
  ServerIndex loaded_ ABSL_GUARDED_BY(mutex_);
  ServerIndex wanted_ ABSL_GUARDED_BY(mutex_);
  PartNames origin_ ABSL_GUARDED_BY(mutex_);
  std::optional<Folder::Claim> claim_ ABSL_GUARDED_BY(mutex_);

  std::thread worker_;
};

}  // namespace sluice::checkpoint
