#pragma once

#include <map>
#include <string>
#include <tuple>

#include "core/thread/mutex.h"
#include "server/checkpoint/catalog.h"

namespace sluice::checkpoint {

// Reads the preambles of a folder's files, each only once. Thread-safe.
class LineageCache {
 public:
  // A file that is damaged or gone has no lineage. `unread` gets the first other error.
  Lineages Read(const std::string& folder, const FileNames& files, absl::Status& unread);

 private:
  // A name can be used again, so the inode, the size and the time of the last write go with it.
  using Identity = std::tuple<std::string, uint64_t, int64_t, int64_t, int64_t>;

  Mutex mutex_;
  std::map<Identity, Lineage> known_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::checkpoint
