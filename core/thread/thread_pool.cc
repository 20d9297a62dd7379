#include "core/thread/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <utility>

#include "core/cgroup.h"
#include "core/thread/poll.h"

namespace sluice {
namespace {

// About as long as waking a sleeping core takes. Threads that poll for longer are in the way of the
// network's.
constexpr std::chrono::microseconds kPollForLoop(100);

}  // namespace

int CoreCount() {
  static const uint64_t kQuota = CgroupLimits::Read().cores.value_or(UINT64_MAX);
  cpu_set_t allowed;
  const uint64_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                             ? CPU_COUNT(&allowed)
                             : std::max(1U, std::thread::hardware_concurrency());
  return static_cast<int>(std::min(cores, kQuota));
}

// One call of ParallelFor.
class ThreadPool::Loop {
 public:
  Loop(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body)
      : count_(count), grain_(grain), pieces_((count + grain - 1) / grain), body_(body) {}

  int64_t pieces_left() const { return pieces_ - next_; }

  // A thread that comes late finds no piece left, and so never touches the body.
  void Run() {
    int64_t done = 0;
    for (int64_t piece; (piece = next_++) < pieces_; ++done) {
      body_(piece * grain_, std::min(count_, (piece + 1) * grain_));
    }
    if (done == 0 || (done_ += done) < pieces_) return;
    MutexLock lock(mutex_);
    finished_.NotifyOne();
  }

  void Wait() {
    Spin(kPollForLoop, [this] { return done_ == pieces_; });
    MutexLock lock(mutex_);
    while (done_ < pieces_) finished_.Wait(mutex_);
  }

 private:
  const int64_t count_;
  const int64_t grain_;
  const int64_t pieces_;
  const std::function<void(int64_t, int64_t)>& body_;
  std::atomic<int64_t> next_ = 0;
  std::atomic<int64_t> done_ = 0;
  Mutex mutex_;
  CondVar finished_;
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Work(); });
}

ThreadPool::~ThreadPool() {
  {
    MutexLock lock(mutex_);
    stopping_ = true;
    ++changes_;
  }
  changes_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadPool::Submit(std::function<void()> task) {
  MutexLock lock(mutex_);
  tasks_.push_back(std::move(task));
  ++changes_;
  changes_.notify_one();
}

void ThreadPool::ParallelFor(int64_t count, int64_t grain,
                             const std::function<void(int64_t, int64_t)>& body) {
  if (count <= grain) {
    if (count > 0) body(0, count);
    return;
  }
  const auto loop = std::make_shared<Loop>(count, grain, body);
  const int64_t wanted = std::min<int64_t>(loop->pieces_left() - 1, size()) - polling_;
  {
    MutexLock lock(mutex_);
    loops_.push_back(loop);
    ++changes_;
  }
  if (2 * wanted > size()) {
    changes_.notify_all();
  } else {
    for (int64_t i = 0; i < wanted; ++i) changes_.notify_one();
  }
  loop->Run();
  {
    MutexLock lock(mutex_);
    std::erase(loops_, loop);
  }
  loop->Wait();
}

std::shared_ptr<ThreadPool::Loop> ThreadPool::LoopToJoin() const {
  const auto open =
      std::ranges::find_if(loops_, [](const auto& loop) { return loop->pieces_left() > 0; });
  return open != loops_.end() ? *open : nullptr;
}

void ThreadPool::Work() {
  bool has_helped = false;
  while (true) {
    std::function<void()> task;
    std::shared_ptr<Loop> loop;
    uint32_t seen = 0;
    {
      MutexLock lock(mutex_);
      seen = changes_;
      if (!tasks_.empty()) {
        task = std::move(tasks_.front());
        tasks_.pop_front();
      } else if (stopping_) {
        return;
      } else {
        loop = LoopToJoin();
      }
    }
    if (task) {
      task();
    } else if (loop != nullptr) {
      loop->Run();
      has_helped = true;
    } else if (has_helped) {
      // Loops often come in quick succession.
      ++polling_;
      has_helped = Poll(kPollForLoop, [&] { return changes_ != seen; });
      --polling_;
    } else {
      changes_.wait(seen);
    }
  }
}

}  // namespace sluice
