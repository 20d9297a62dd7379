#pragma once

#include <csignal>

#include "absl/time/time.h"

namespace sluice {

// Turns SIGTERM and SIGINT into something to wait for. Create it before any thread starts, so that
// none of them takes the signal.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGTERM);
    sigaddset(&signals_, SIGINT);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
  }

  // Waits up to `timeout` for either signal, and returns whether one has arrived.
  bool Wait(absl::Duration timeout) const {
    const timespec limit = absl::ToTimespec(timeout);
    return sigtimedwait(&signals_, nullptr, &limit) > 0;
  }

 private:
  sigset_t signals_;
};

}  // namespace sluice
