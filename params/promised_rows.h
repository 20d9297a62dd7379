#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <vector>

#include "core/thread/mutex.h"
#include "params/parameter.h"

namespace sluice::params {

// The ids of the gradients that a table has promised room to, and not applied yet. Thread-safe.
class PromisedRows {
 public:
  // Lists the ids, which are int64, until the result is dropped.
  RowPromise Add(Buffer ids) {
    MutexLock lock(mutex_);
    count_ += CountOf(ids);
    const auto entry = lists_.insert(lists_.end(), std::move(ids));
    return {this, [this, entry](void*) {
              MutexLock removing(mutex_);
              count_ -= CountOf(*entry);
              lists_.erase(entry);
            }};
  }

  // Both include repeats.
  int64_t count() const { return count_; }
  std::vector<int64_t> Ids() const {
    std::vector<int64_t> ids;
    MutexLock lock(mutex_);
    for (const Buffer& list : lists_) {
      const auto* first = reinterpret_cast<const int64_t*>(list.data());
      ids.insert(ids.end(), first, first + CountOf(list));
    }
    return ids;
  }

 private:
  static int64_t CountOf(const Buffer& ids) {
    return static_cast<int64_t>(ids.size() / sizeof(int64_t));
  }

  std::atomic<int64_t> count_ = 0;
  mutable Mutex mutex_;
  std::list<Buffer> lists_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::params
