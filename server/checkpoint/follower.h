#pragma once

#include <optional>
#include <utility>

#include "server/checkpoint/restorer.h"

namespace sluice::checkpoint {

// Moves a server that only answers reads to each newer checkpoint of its folder. Reads wait while
// it changes over, and none fails. It belongs to the checkpoint thread.
class Follower {
 public:
  Follower(const MemoryBudget& budget, const Folder& folder, Restorer& restorer)
      : budget_(budget), folder_(folder), restorer_(restorer) {}

  void Poll();
  // Any thread: why the server is not at the newest checkpoint.
  absl::Status error() const {
    MutexLock lock(mutex_);
    return error_;
  }

 private:
  // A checkpoint's files and when each was written. That tells a new job from the one before, and
  // a copy that has ended from one that was under way.
  using Identity = std::pair<FileNames, std::vector<std::optional<absl::Time>>>;

  Identity Identify(const FileNames& files) const;
  // In proportion to the memory that a checkpoint takes. 0 if that cannot be told.
  uint64_t WeightOf(const FileNames& files) const;
  absl::Status CheckFitsAlone(const FileNames& files) const;
  // Returns whether the server holds another checkpoint than at the last call.
  bool NoteOrigin();
  absl::Status MoveToNewest(ServerIndex server);
  absl::Status MoveTo(const FileNames& files, ServerIndex server);

  const MemoryBudget& budget_;
  const Folder& folder_;
  Restorer& restorer_;
  // The checkpoint that was last loaded, or found to be of no use.
  Identity tried_;
  FileNames origin_;
  // What WeightOf gave for the origin.
  uint64_t weight_ = 0;

  mutable Mutex mutex_;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::checkpoint
