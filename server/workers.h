#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <utility>

#include "core/thread/thread_pool.h"
#include "sluice/buffer.h"

namespace sluice {

// An upper estimate of what a task does, made before it runs.
struct Work {
  static constexpr uint64_t kUnbounded = uint64_t{1} << 60;
  // About 200 microseconds. Waking a worker would add a tenth to that.
  static constexpr uint64_t kShortBytes = 2 * kMiB;

  bool is_short() const { return bytes <= kShortBytes; }

  // The memory that it reads and writes.
  uint64_t bytes = 0;
  // It takes locks on parameters, so it may have to wait for other work that does.
  bool locks_parameters = false;
};

// Counts the tasks that a server's workers have taken and not finished. Thread-safe.
class Backlog {
 public:
  // Counts work that a thread does by itself, for as long as this lives.
  class Entry {
   public:
    Entry(Backlog& backlog, Work work)
        : backlog_(backlog), work_(work), added_(backlog.Add(work)) {}
    Entry(const Entry&) = delete;
    ~Entry() {
      if (added_) backlog_.Remove(work_);
    }

   private:
    Backlog& backlog_;
    const Work work_;
    const bool added_;
  };

  // Returns false, and counts nothing, after Close.
  bool Add(Work work);
  void Remove(Work work);

  // Whether a short task could find a parameter locked for long.
  bool blocks_parameters() const { return long_on_parameters_ > 0; }

  void AwaitEmpty();
  // Waits until it is empty, and takes no more tasks.
  void Close();

 private:
  std::atomic<int> long_on_parameters_ = 0;

  Mutex mutex_;
  CondVar emptied_;
  int tasks_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

// Threads that keep long work off the network, timer and checkpoint threads, which must stay free
// to read heartbeats, meet deadlines and write files. Thread-safe.
class Workers {
 public:
  // While it lives, short work may stay on this thread, because a request has just arrived here.
  // That is limited to kBytes in all, however many waiting calls the request wakes.
  class Arrival {
   public:
    static constexpr uint64_t kBytes = 2 * Work::kShortBytes;

    Arrival();
    Arrival(const Arrival&) = delete;
    ~Arrival();

   private:
    const bool outermost_;
  };

  // Close `backlog` before destroying this.
  Workers(int threads, Backlog& backlog) : backlog_(backlog), threads_(threads) {}

  // Runs `task` here if that is allowed, and otherwise on one of these threads. Call it with no
  // lock held.
  template <typename Task>
  void Run(Work work, Task task) {
    if (TakeIfShort(work)) return task();
    RunOnWorker(work, std::move(task));
  }

  // Queues `task` and returns, so it is safe under a lock.
  void Post(Work work, std::function<void()> task);

 private:
  bool TakeIfShort(Work work) const;
  void RunOnWorker(Work work, std::function<void()> task);

  Backlog& backlog_;
  ThreadPool threads_;
};

}  // namespace sluice
