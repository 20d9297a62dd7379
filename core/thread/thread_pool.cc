#include "core/thread/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <utility>

#include "core/cgroup.h"

namespace sluice {
namespace {

// Polls for about as long as waking a sleeping core takes. Loops often come in quick succession.
template <typename Condition>
void PollBriefly(const Condition& condition) {
  const auto until = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!condition() && std::chrono::steady_clock::now() < until) std::this_thread::yield();
}

}  // namespace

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
    std::atomic<int64_t> done = 0;
    Mutex mutex;
    CondVar finished;
  };
  // A thread that starts late finds no piece left, and so never touches `body`.
  auto progress = std::make_shared<Progress>();
  auto work = [progress, pieces, count, grain, &body] {
    int64_t done = 0;
    for (int64_t piece; (piece = progress->next++) < pieces; ++done) {
      body(piece * grain, std::min(count, (piece + 1) * grain));
    }
    if (done == 0 || (progress->done += done) < pieces) return;
    MutexLock lock(progress->mutex);
    progress->finished.NotifyOne();
  };
  Recruit(pieces - 1, work);
  work();
  PollBriefly([&] { return progress->done == pieces; });
  MutexLock lock(progress->mutex);
  while (progress->done < pieces) progress->finished.Wait(progress->mutex);
}

void ThreadPool::Recruit(int64_t most, const std::function<void()>& task) {
  int64_t helpers = 0;
  {
    MutexLock lock(mutex_);
    helpers = std::min<int64_t>(most, size() - working_ - std::ssize(tasks_));
    if (helpers <= 0) return;
    tasks_.insert(tasks_.end(), helpers, task);
    ++recruitments_;
  }
  if (2 * helpers > size()) return changed_.NotifyAll();
  for (; helpers > 0; --helpers) changed_.NotifyOne();
}

void ThreadPool::Work() {
  // Only a pool that runs loops polls for the next task.
  uint64_t recruitments = 0;
  while (true) {
    std::function<void()> task;
    {
      MutexLock lock(mutex_);
      while (tasks_.empty() && !stopping_) changed_.Wait(mutex_);
      if (tasks_.empty()) return;
      task = std::move(tasks_.front());
      tasks_.pop_front();
      ++working_;
    }
    std::exchange(task, nullptr)();
    {
      MutexLock lock(mutex_);
      --working_;
      if (std::exchange(recruitments, recruitments_) == recruitments_ || !tasks_.empty()) continue;
    }
    PollBriefly([&] { return recruitments_ != recruitments; });
  }
}

}  // namespace sluice
