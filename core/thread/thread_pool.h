#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/thread/mutex.h"

namespace sluice {

// The cores that this process may run on, or its control group's CPU quota if that is lower.
int CoreCount();

// A fixed set of threads that start tasks in the order given. Thread-safe.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  // Runs the tasks that are left.
  ~ThreadPool();

  int size() const { return static_cast<int>(threads_.size()); }

  // Requires size() > 0.
  void Submit(std::function<void()> task);

  // Calls body(begin, end) on each `grain`-sized piece of [0, count), and returns when all are
  // done. The caller works too, so calls may nest, and finish even if the pool is busy or has no
  // threads.
  void ParallelFor(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

 private:
  class Loop;

  void Work();
  // The oldest that has pieces left, so that an inner loop gets help only when the outer one needs
  // none. Null if there is none.
  std::shared_ptr<Loop> LoopToJoin() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Mutex mutex_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Loop>> loops_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // Rises after each change of those three. Idle threads poll it or sleep on it.
  std::atomic<uint32_t> changes_ = 0;
  std::atomic<int> polling_ = 0;

  std::vector<std::thread> threads_;
};

}  // namespace sluice
