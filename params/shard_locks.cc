#include "params/shard_locks.h"

#include <algorithm>
#include <utility>

namespace sluice::params {

ShardLocks::Guard::Guard(ShardLocks& locks, Mode mode, const ShardSet& shards)
    : locks_(&locks), mode_(mode), shards_(shards) {
  locks.Acquire(*this);
}

// With no writer about, locking every shard is as quick and saves hashing the ids.
ShardLocks::Guard::Guard(ShardLocks& locks, std::span<const int64_t> ids)
    : locks_(&locks), mode_(Mode::kShared), shards_(ShardSet::All()) {
  if (locks.TryAcquireWithoutWriters(*this)) return;
  shards_ = ShardSet();
  shards_.AddShardsOf(ids);
  locks.Acquire(*this);
}

void ShardLocks::Guard::Unlock() {
  if (locks_ != nullptr) std::exchange(locks_, nullptr)->Release(*this);
}

void ShardLocks::Acquire(const Guard& request) {
  MutexLock lock(mutex_);
  queue_.push_back(&request);
  if (request.mode_ == Mode::kExclusive) ++writers_;
  ++waiting_;
  while (MustWait(request)) released_.Wait(mutex_);
  --waiting_;
}

bool ShardLocks::TryAcquireWithoutWriters(const Guard& reader) {
  MutexLock lock(mutex_);
  if (writers_ > 0) return false;
  queue_.push_back(&reader);
  return true;
}

void ShardLocks::Release(const Guard& request) {
  MutexLock lock(mutex_);
  queue_.erase(std::find(queue_.begin(), queue_.end(), &request));
  if (request.mode_ == Mode::kExclusive) --writers_;
  if (waiting_ > 0) released_.NotifyAll();
}

bool ShardLocks::MustWait(const Guard& request) const {
  for (const Guard* earlier : queue_) {
    if (earlier == &request) break;
    const bool both_read = earlier->mode_ == Mode::kShared && request.mode_ == Mode::kShared;
    if (!both_read && earlier->shards_.Overlaps(request.shards_)) return true;
  }
  return false;
}

}  // namespace sluice::params
