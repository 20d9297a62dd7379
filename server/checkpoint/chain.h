#pragma once

#include <utility>
#include <vector>

#include "server/checkpoint/folder.h"
#include "server/checkpoint/snapshot.h"

namespace sluice::checkpoint {

// A server's last whole file and the incremental ones since. It writes the next file, and decides
// whether that builds on them or folds them into a new base. Not thread-safe.
class Chain {
 public:
  explicit Chain(const Folder& folder) : folder_(folder) {}

  // The next file is whole, and the files from now on belong to that job.
  void Begin(uint64_t job);
  // Call it if a snapshot is taken and not written, since the next one leaves out its changes.
  void Break() { links_.clear(); }

  // Returns the size of the file.
  absl::StatusOr<uint64_t> Write(Snapshot snapshot, const FileName& name);
  // How many files the last one builds on.
  size_t bases() const { return links_.empty() ? 0 : links_.size() - 1; }

 private:
  struct Link {
    FileName name;
    WrittenFile written;
    uint64_t changes = 0;
  };

  bool ShouldGrow(const Snapshot::Increment& next) const;
  absl::Status CheckLinks() const;

  const Folder& folder_;
  uint64_t job_ = 0;
  // The newest first.
  std::vector<Link> links_;
};

}  // namespace sluice::checkpoint
