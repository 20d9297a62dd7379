#pragma once

#include <cstdint>
#include <functional>
#include <map>

#include "core/thread/mutex.h"

namespace sluice {

// Holds a primary's answers until its backups have every change that those could reveal, and while
// a backup may have taken over. It lets nothing pass before the first Set. Thread-safe.
class AnswerGate {
 public:
  static constexpr uint64_t kEverything = UINT64_MAX;

  // Runs `send` now or later, or never if the gate closes first. `position` is the journal's.
  void Pass(uint64_t position, std::function<void()> send);

  // Answers up to `position` may leave, until `lease`. It sends none, so it is safe under a lock.
  void Set(uint64_t position, Deadline lease);
  // Sends those that may leave.
  void Release();
  // Drops the answers, now and later.
  void Close();
  bool closed() const;

  // Whether no backup can have taken over.
  bool has_lease() const;

 private:
  using Held = std::multimap<uint64_t, std::function<void()>>;

  bool HasLease() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !closed_ && Clock::now() < lease_;
  }

  mutable Mutex mutex_;
  uint64_t limit_ ABSL_GUARDED_BY(mutex_) = 0;
  Deadline lease_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  Held held_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
