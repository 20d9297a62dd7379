#pragma once

#include <atomic>
#include <csignal>
#include <thread>

#include "absl/time/time.h"
#include "core/thread/mutex.h"

namespace sluice::trainer {

// Takes SIGTERM and SIGINT. A signal ends the process at once, with 128 plus its number, unless the
// trainer has asked for time to stop by itself. A second signal always does. Thread-safe.
class StopRequest {
 public:
  // Call it while the process has one thread.
  StopRequest();
  ~StopRequest();

  // The signal, or 0.
  int signal() const { return signal_; }
  // Counts a signal that another rank got as this one's.
  void AdoptPeerSignal();

  // Gives the trainer this long, from now or from the signal, whichever is later.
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
