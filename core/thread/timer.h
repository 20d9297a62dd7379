#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <thread>
#include <utility>

#include "core/thread/mutex.h"

namespace sluice {

// Runs callbacks at their deadlines, one at a time, on one thread. Thread-safe.
class Timer {
 public:
  using Id = std::pair<Deadline, uint64_t>;

  Timer();
  ~Timer() { Stop(); }

  Id Schedule(Deadline when, std::function<void()> callback);
  // Does not wait: a callback that has begun goes on.
  void Cancel(Id id);
  // Waits for the callback that is running. No other runs afterwards.
  void Stop();

 private:
  void Run();

  Mutex mutex_;
  CondVar changed_;
  std::map<Id, std::function<void()>> callbacks_ ABSL_GUARDED_BY(mutex_);
  uint64_t scheduled_ ABSL_GUARDED_BY(mutex_) = 0;
  Deadline wakes_at_ ABSL_GUARDED_BY(mutex_) = Deadline::max();
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;

  std::thread thread_;
};

}  // namespace sluice
