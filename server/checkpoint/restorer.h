#pragma once

#include <atomic>
#include <functional>

#include "server/checkpoint/index_lock.h"
#include "server/checkpoint/saver.h"

namespace sluice::checkpoint {

// Loads this server's share of a checkpoint into the engine, and keeps calls waiting until it is
// there. A server that was not told its index learns which share that is from its first client.
//
// Thread-safe, but the methods marked so belong to the checkpoint thread, which `wake` wakes.
class Restorer {
 public:
  // Puts what the server holds from its start into an empty engine. Imports are for a server that
  // has no checkpoint.
  using Install = std::function<absl::Status(bool with_imports)>;

  Restorer(const EngineParts& engine, const Folder& folder, Saver& saver,
           std::function<void()> wake)
      : engine_(engine),
        folder_(folder),
        saver_(saver),
        wake_(std::move(wake)),
        lock_(folder.path(), engine.cluster) {}

  // Restores at once if the server's index is known, or if a lone server wrote the checkpoint.
  absl::Status Open(Install install);

  // In place of Open, for a backup that becomes the primary. The engine keeps what it holds.
  void TakeOver(Install install, FileNames origin);
  // Whether the engine has all of its share, and no restore is under way.
  bool holds_share() const;

  // Calls `serve` if the server holds its share for this caller, and restores nothing until the
  // call has finished or is parked. Otherwise fails the call, or parks it until `again`. `writes`
  // settles the server's index, and claims that in the folder.
  void Admit(const CallPtr& call, bool writes, absl::FunctionRef<void()> serve,
             const WaitQueue::Resume& again);
  // Refuses calls with `why` from now on. Returns false if it did so already.
  bool Close(const absl::Status& why);
  void ReleaseClaim();
  // Takes the lock anew if the folder was emptied or replaced. Fails if another job has it now.
  absl::Status ConfirmClaim();

  // The index that this server's files may carry. Unknown until the server has claimed that index
  // in the folder, and holds its share.
  ServerIndex claimed_index() const;
  // The index whose share the engine holds, if it holds any.
  ServerIndex loaded_index() const;
  // False while another process holds the lock that this server needs in order to take a write, and
  // while a server that follows checkpoints has found none.
  bool can_serve() const { return !locked_out_ && !lacks_checkpoint_; }
  // The checkpoint that the engine's state began with.
  FileNames origin() const;

  // Checkpoint thread: takes the lock if its holder has let it go.
  void RetryLock();
  // Checkpoint thread: another server may have found its own file of the checkpoint damaged. Until
  // this one has a write, it then goes back to the checkpoint before too.
  void LeaveDamagedCheckpoint();
  // Checkpoint thread: restores the newest checkpoint if a parked call needs that.
  void RestoreForWaitingCalls();
  // Checkpoint thread: replaces the engine's state with what `read` gives, as `run`.
  absl::Status Load(ServerIndex server, uint64_t run,
                    absl::FunctionRef<absl::StatusOr<Restored>()> read);
  absl::Status LoadNewest(ServerIndex server, uint64_t run);
  // Whether the engine still holds just `files`, with no run begun.
  bool Holds(const FileNames& files) const;
  // Makes `files` the origin. The engine's state must have come of theirs.
  void Adopt(const FileNames& files);

 private:
  // Returns false if it parked the call.
  absl::StatusOr<bool> Enter(const CallPtr& call, bool writes, const WaitQueue::Resume& again);
  absl::StatusOr<ServerIndex> IndexFor(const Caller& caller, bool writes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status TakeLock(ServerIndex server) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Before the first write. A store keeps the lock, and a server for trainers only sees that it is
  // free.
  absl::Status TakeLockEarly(ServerIndex server) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Returns false if it parked the call until the lock may be free.
  absl::StatusOr<bool> LockOrPark(const CallPtr& call, ServerIndex server,
                                  const WaitQueue::Resume& again)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Claim(ServerIndex server) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Replace(const Restored& restored, ServerIndex server, uint64_t run);
  absl::Status TakeSettingsOfConfig(const ServerImage& image);
  void CommitEverything(absl::FunctionRef<void()> change);

  const EngineParts engine_;
  const Folder& folder_;
  Saver& saver_;
  const std::function<void()> wake_;
  Install install_;
  // How many servers wrote the checkpoint that was there at the start; 0 if there was none.
  int writers_ = 0;
  std::atomic<bool> locked_out_ = false;
  std::atomic<bool> lacks_checkpoint_ = false;

  mutable Mutex mutex_;
  CondVar idle_;
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
  bool loading_ ABSL_GUARDED_BY(mutex_) = false;
  // Whether the engine lacks its share, because restoring has not begun, has failed, or is due
  // again.
  bool empty_ ABSL_GUARDED_BY(mutex_) = false;
  // Calls whose Call::admission still exists.
  int serving_ ABSL_GUARDED_BY(mutex_) = 0;
  // The index whose share the engine holds, and the one that a parked call needs.
  ServerIndex loaded_ ABSL_GUARDED_BY(mutex_);
  ServerIndex wanted_ ABSL_GUARDED_BY(mutex_);
  FileNames origin_ ABSL_GUARDED_BY(mutex_);
  IndexLock lock_ ABSL_GUARDED_BY(mutex_);
  // It has the lock and has had a write, so it saves. A server that is only read leaves the folder
  // alone.
  bool claimed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sluice::checkpoint
