#include "core/thread/timer.h"

namespace sluice {

Timer::Timer() : thread_([this] { Run(); }) {}

Timer::Id Timer::Schedule(Deadline when, std::function<void()> callback) {
  MutexLock lock(mutex_);
  const Id id{when, ++scheduled_};
  if (stopped_) return id;
  callbacks_.emplace(id, std::move(callback));
  // Most deadlines are cancelled long before they are due, and cost the thread no wake-up.
  if (when < wakes_at_) {
    wakes_at_ = when;
    changed_.NotifyOne();
  }
  return id;
}

void Timer::Cancel(Id id) {
  decltype(callbacks_)::node_type released_after_the_lock;
  MutexLock lock(mutex_);
  released_after_the_lock = callbacks_.extract(id);
}

void Timer::Stop() {
  decltype(callbacks_) dropped;
  {
    MutexLock lock(mutex_);
    stopped_ = true;
    dropped.swap(callbacks_);
    changed_.NotifyOne();
  }
  if (thread_.joinable()) thread_.join();
}

void Timer::Run() {
  while (true) {
    std::function<void()> due;
    {
      MutexLock lock(mutex_);
      while (!stopped_) {
        const Deadline now = Clock::now();
        if (!callbacks_.empty()) {
          wakes_at_ = callbacks_.begin()->first.first;
          if (wakes_at_ <= now) break;
        } else if (wakes_at_ <= now || wakes_at_ == Deadline::max()) {
          wakes_at_ = now + std::chrono::hours(1);
        }
        changed_.WaitUntil(mutex_, wakes_at_);
      }
      if (stopped_) return;
      due = std::move(callbacks_.extract(callbacks_.begin()).mapped());
    }
    due();
  }
}

}  // namespace sluice
