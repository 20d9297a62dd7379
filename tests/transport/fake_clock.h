#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <thread>

#include "core/thread/clock.h"

namespace sluice::test {

// While it exists, Clock stands still except for Advance. Create it before any thread that uses the
// Clock, and destroy it after them. Thread-safe.
class FakeClock final : private Clock::Source {
 public:
  FakeClock() { Clock::set_source(this); }
  FakeClock(const FakeClock&) = delete;
  FakeClock& operator=(const FakeClock&) = delete;
  ~FakeClock() override { Clock::set_source(nullptr); }

  // Returns once every wait whose deadline has come has woken.
  void Advance(absl::Duration time) {
    std::unique_lock lock(mutex_);
    now_.store(Now() + absl::ToChronoNanoseconds(time), std::memory_order_relaxed);
    // A waiter that is listed but not yet asleep misses a notification, so they are repeated.
    while (NotifyDueWaiters()) {
      lock.unlock();
      std::this_thread::yield();
      lock.lock();
    }
  }

 private:
  struct Waiter {
    std::condition_variable* condition;
    Deadline deadline;
  };

  // Relaxed, so that reading the time does not order threads and hide their races.
  Clock::time_point Now() override { return now_.load(std::memory_order_relaxed); }

  void WaitUntil(std::condition_variable& condition, std::unique_lock<std::mutex>& lock,
                 Deadline deadline) override {
    std::unique_lock listing(mutex_);
    if (Now() >= deadline) return;
    const auto waiter = waiters_.insert(waiters_.end(), {&condition, deadline});
    listing.unlock();
    condition.wait(lock);  // NOLINT(bugprone-spuriously-wake-up-functions): the caller loops.
    listing.lock();
    waiters_.erase(waiter);
  }

  bool NotifyDueWaiters() {
    bool any = false;
    for (const Waiter& waiter : waiters_) {
      if (waiter.deadline > Now()) continue;
      waiter.condition->notify_all();
      any = true;
    }
    return any;
  }

  std::atomic<Clock::time_point> now_ = std::chrono::steady_clock::now();
  std::mutex mutex_;
  std::list<Waiter> waiters_;
};

}  // namespace sluice::test
