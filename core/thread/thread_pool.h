#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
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
  // done. The caller works too, and only idle threads help, so calls may nest.
  void ParallelFor(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

 private:
  void Work();
  // Has up to `most` idle threads run `task`.
  void Recruit(int64_t most, const std::function<void()>& task);

  Mutex mutex_;
  CondVar changed_;
  std::deque<std::function<void()>> tasks_ ABSL_GUARDED_BY(mutex_);
  int working_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // Counts the calls of Recruit that found a thread.
  std::atomic<uint64_t> recruitments_ = 0;

  std::vector<std::thread> threads_;
};

}  // namespace sluice
