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

 private:
  // A checkpoint's files and when each was written. That tells a new job from the one before, and
  // a copy that has ended from one that was under way.
  using Identity = std::pair<FileNames, std::vector<std::optional<absl::Time>>>;

  Identity Identify(const FileNames& files) const;
  absl::Status MoveToNewest(ServerIndex server);
  absl::Status MoveTo(const FileNames& files, ServerIndex server);

  const MemoryBudget& budget_;
  const Folder& folder_;
  Restorer& restorer_;
  // The checkpoint that was last loaded, or found to be of no use.
  Identity tried_;
  FileNames origin_;
  absl::Status logged_;
};

}  // namespace sluice::checkpoint
