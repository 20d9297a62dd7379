#include "core/thread/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "core/cgroup.h"

namespace sluice {

int CoreCount() {
  static const uint64_t kQuota = CgroupLimits::Read().cores.value_or(UINT64_MAX);
  cpu_set_t allowed;
  const uint64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                             ? CPU_COUNT(&allowed)
                             : std::max(1U, std::thread::hardware_concurrency());
  return static_cast<int>(std::min(cores, kQuota));
}

ThreadPool::ThreadPool(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    MutexLock lock(mutex_);
    stopping_ = true;
  }
  changed_.NotifyAll();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Submit(std::function<void()> task) {
  MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.NotifyOne();
}

void ThreadPool::ParallelFor(int64_t count, int64_t grain,
                             const std::function<void(int64_t, int64_t)>& body) {
  const int64_t pieces = (count + grain - 1) / grain;
  if (pieces <= 1) {
    if (count > 0) body(0, count);
    return;
  }
  struct Progress {
    std::atomic<int64_t> next = 0;
    Mutex mutex;
    CondVar changed;
    int64_t done ABSL_GUARDED_BY(mutex) = 0;
  };
  // A thread that starts late finds no piece left, and so never touches `body`.
  auto progress = std::make_shared<Progress>();
  auto work = [progress, pieces, count, grain, &body] {
    int64_t done = 0;
    for (int64_t piece; (piece = progress->next++) < pieces; ++done) {
      body(piece * grain, std::min(count, (piece + 1) * grain));
    }
    MutexLock lock(progress->mutex);
    progress->done += done;
    if (progress->done == pieces) progress->changed.NotifyOne();
  };
  for (int64_t i = std::min<int64_t>(size(), pieces - 1); i > 0; --i) Submit(work);
  work();
  MutexLock lock(progress->mutex);
  while (progress->done < pieces) progress->changed.Wait(progress->mutex);
}

void ThreadPool::Work() {
  while (true) {
    std::function<void()> task;
    {
      MutexLock lock(mutex_);
      while (tasks_.empty() && !stopping_) changed_.Wait(mutex_);
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
    }
    task();
  }
}

}  // namespace sluice
