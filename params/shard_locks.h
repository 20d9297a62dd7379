#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/thread/mutex.h"
#include "params/shard_set.h"

namespace sluice::params {

// A reader-writer lock for each shard of one table. Thread-safe.
//
// A call locks all the shards that it needs at once, by joining a queue. It goes ahead when no
// earlier request wants one of those shards in a conflicting mode. So calls on different shards run
// together, nobody starves, and there is no order among the shards to get wrong. The cost does not
// grow with the number of shards: 128 ids fall into about 100 of them, and taking that many mutexes
// would cost a good part of what looking the ids up does.
class ShardLocks {
 public:
  enum class Mode { kShared, kExclusive };

  // Holds its shards from construction until Unlock or destruction, which may be on another thread.
  // A caller must not wait for a second guard of the same table while it holds one.
  class Guard {
   public:
    Guard(ShardLocks& locks, Mode mode, const ShardSet& shards);
    // Locks at least the shards of `ids`, for reading.
    Guard(ShardLocks& locks, std::span<const int64_t> ids);
    Guard(const Guard&) = delete;
    Guard& operator=(const Guard&) = delete;
    ~Guard() { Unlock(); }

    const ShardSet& shards() const { return shards_; }
    // Does nothing the second time.
    void Unlock();

   private:
    friend class ShardLocks;

    ShardLocks* locks_;
    const Mode mode_;
    ShardSet shards_;
  };

 private:
  void Acquire(const Guard& request);
  // Succeeds, without waiting, only if no writer holds or wants any shard.
  bool TryAcquireWithoutWriters(const Guard& reader);
  void Release(const Guard& request);
  bool MustWait(const Guard& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  CondVar released_;
  // The requests that hold or wait, in order of arrival.
  std::vector<const Guard*> queue_ ABSL_GUARDED_BY(mutex_);
  int writers_ ABSL_GUARDED_BY(mutex_) = 0;
  int waiting_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice::params
