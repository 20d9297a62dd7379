#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "absl/time/time.h"

namespace sluice {

using Deadline = std::chrono::steady_clock::time_point;

// The clock of every deadline and timeout. It is monotonic, so setting the date does not move them.
class Clock {
 public:
  using duration = Deadline::duration;
  using time_point = Deadline;

  // What a test puts in place of the system's clock, to move time by hand.
  class Source {
   public:
    virtual ~Source() = default;
    virtual time_point Now() = 0;
    // Waits until `condition` is notified or Now() reaches the deadline. It may return early.
    virtual void WaitUntil(std::condition_variable& condition, std::unique_lock<std::mutex>& lock,
                           Deadline deadline) = 0;
  };

  static time_point now() {
    if (Source* fake = source()) [[unlikely]] {
      return fake->Now();
    }
    return std::chrono::steady_clock::now();
  }

  // Null stands for the system's clock. Change it only while no other thread uses the clock.
  static Source* source() { return source_.load(std::memory_order_relaxed); }
  static void set_source(Source* source) { source_ = source; }

 private:
  // Hidden, so that the shared library reads it directly and not through its table of symbols.
  [[gnu::visibility("hidden")]] static inline std::atomic<Source*> source_ = nullptr;
};

inline Deadline After(absl::Duration timeout) {
  constexpr absl::Duration kLongest = absl::Hours(24 * 365 * 10);
  return Clock::now() +
         absl::ToChronoNanoseconds(std::max(std::min(timeout, kLongest), absl::ZeroDuration()));
}
inline absl::Duration Until(Deadline deadline) { return absl::FromChrono(deadline - Clock::now()); }
inline absl::Duration Since(Clock::time_point start) { return -Until(start); }

}  // namespace sluice
