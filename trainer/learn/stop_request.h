#pragma once

#include <atomic>
#include <csignal>
#include <thread>

#include "absl/time/time.h"
#include "core/thread/mutex.h"

namespace sluice::trainer {

// Handles SIGTERM and SIGINT. A signal ends the process at once, with 128 plus its number as the
// exit status, unless the trainer has set a grace period in which to stop by itself. A second
// signal always ends it at once. Thread-safe.
class StopRequest {
 public:
  // Call it while the process has one thread.
  StopRequest();
  ~StopRequest();

  // Returns the signal that has arrived, or 0.
  int signal() const { return signal_; }
  // Acts as if this process had got the signal that another rank reported.
  void AdoptPeerSignal();

  // Gives the trainer this long to stop, from now or from the signal, whichever is later.
  void SetGrace(absl::Duration grace);

 private:
  void Watch();
  bool HasTimeLeft(Clock::time_point signalled);

  sigset_t watched_;
  std::atomic<int> signal_ = 0;
  std::atomic<bool> closing_ = false;

  Mutex mutex_;
  Clock::time_point allowed_at_ ABSL_GUARDED_BY(mutex_);
  absl::Duration grace_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace sluice::trainer
