#pragma once

#include <optional>
#include <string>

#include "core/file.h"
#include "server/server_index.h"

namespace sluice::checkpoint {

// A server's sole right to write the files of its index in a folder. Not thread-safe.
class IndexLock {
 public:
  // The servers of one `cluster` share their locks, because its map says which of them saves.
  explicit IndexLock(std::string folder, uint64_t cluster = 0)
      : folder_(std::move(folder)), cluster_(cluster) {}
  ~IndexLock() { Release(); }

  // For a server that does not know its index yet. If it is the first on the folder, no later one
  // can take the folder for itself alone.
  void ClaimPrecedence() { TakeFile(".first.lock", first_, {}).IgnoreError(); }

  // Does nothing if it is held already. It fails with FAILED_PRECONDITION if a running process of
  // this host has it, and with UNAVAILABLE if its holder may be dead, since a file server drops the
  // locks of a dead client only after a while.
  absl::Status Take(ServerIndex server);
  void Release();
  // Whether it is held, on the file that the folder has now. It is not once that was removed, or
  // the folder moved.
  bool IsCurrent() const;

  // Whether the last Take failed because of another holder.
  bool blocked() const { return blocked_; }

 private:
  absl::Status TakeFile(const std::string& name, std::optional<File>& held, ServerIndex server);

  const std::string folder_;
  const uint64_t cluster_;
  std::optional<File> first_;
  std::optional<File> index_;
  bool blocked_ = false;
};

}  // namespace sluice::checkpoint
