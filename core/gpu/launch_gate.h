#pragma once

#include "core/thread/mutex.h"

namespace sluice::gpu {

// Keeps launches over several GPUs apart from calls that allocate, free or pin memory.
// GroupLaunchGuard says why. Any number of either kind may run together, and a launch that waits
// holds new memory calls back. Thread-safe.
class LaunchGate {
 public:
  // There is one for the process, because the driver's locks are the process's too.
  static LaunchGate& Get() {
    static auto* const kGate = new LaunchGate;
    return *kGate;
  }

  void BeginLaunch() {
    const MutexLock lock(mutex_);
    ++launches_;
    while (memory_calls_ > 0) changed_.Wait(mutex_);
  }

  void EndLaunch() {
    const MutexLock lock(mutex_);
    if (--launches_ == 0) changed_.NotifyAll();
  }

  void BeginMemoryCall() {
    const MutexLock lock(mutex_);
    while (launches_ > 0) changed_.Wait(mutex_);
    ++memory_calls_;
  }

  void EndMemoryCall() {
    const MutexLock lock(mutex_);
    if (--memory_calls_ == 0) changed_.NotifyAll();
  }

 private:
  Mutex mutex_;
  CondVar changed_;
  int launches_ ABSL_GUARDED_BY(mutex_) = 0;  // Running or waiting.
  int memory_calls_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice::gpu
