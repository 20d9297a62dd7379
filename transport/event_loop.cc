#include "transport/event_loop.h"

#include <utility>

#include "core/thread/poll.h"
#include "core/thread/thread_pool.h"
#include "transport/poll_policy.h"

namespace sluice {
namespace {

constexpr std::chrono::milliseconds kAllThreadsFor(5);
constexpr std::chrono::milliseconds kParkFor(1);
constexpr std::chrono::milliseconds kPollForChunk(1);

thread_local const EventLoop* polled_by_this_caller = nullptr;

// Polling and parking spend real time, so they do not follow a test's Clock.
Deadline RealNow() { return std::chrono::steady_clock::now(); }

void RunTag(void* tag, bool ok) {
  const std::unique_ptr<std::function<void(bool)>> callback(
      static_cast<std::function<void(bool)>*>(tag));
  (*callback)(ok);
}

}  // namespace

EventLoop::~EventLoop() {
  Grow(1);  // Somebody has to drain the queue.
  std::vector<std::thread> threads;
  {
    MutexLock lock(mutex_);
    while (references_ > 0) released_.Wait(mutex_);
    threads.swap(threads_);
    stopping_ = true;
    needed_.NotifyAll();
  }
  queue_.Shutdown();
  for (std::thread& thread : threads) thread.join();
}

void EventLoop::Grow(int threads) {
  MutexLock lock(mutex_);
  while (threads_.size() < threads) threads_.emplace_back([this] { Serve(); });
}

void EventLoop::UseAllThreads() {
  const Deadline now = RealNow();
  if (all_threads_until_.exchange(now + kAllThreadsFor) > now) return;
  MutexLock lock(mutex_);
  needed_.NotifyAll();
}

void EventLoop::Post(std::function<void()> task) {
  queue_.Post(std::move(task));
  UseAllThreads();
}

void EventLoop::NoteChunk(const Lane& lane) {
  if (last_chunk_lane_.exchange(&lane) != &lane) return UseAllThreads();
  chunk_due_by_ = RealNow() + kPollForChunk;
}

void EventLoop::EnsureListener() {
  chunk_due_by_ = Deadline();
  if (listening_ > 0) return;
  MutexLock lock(mutex_);
  needed_.NotifyOne();
}

void EventLoop::UseAllThreadsIfBusy() {
  if (listening_ == 0) UseAllThreads();
}

void EventLoop::PollOnCaller(const std::function<bool()>& done, Clock::duration limit) {
  const Deadline deadline = RealNow() + limit;
  caller_polls_until_ = deadline;
  const EventLoop* const outer = std::exchange(polled_by_this_caller, this);
  void* tag = nullptr;
  bool ok = false;
  while (!done()) {
    RunPostponed();
    if (queue_.TryNext(tag, ok)) {
      RunTag(tag, ok);
    } else if (RealNow() > deadline) {
      EndCallerPolling();
      break;
    } else {
      std::this_thread::yield();
    }
  }
  polled_by_this_caller = outer;
}

void EventLoop::BeforeNextWait(std::function<void()> task) {
  if (polled_by_this_caller != this) return task();
  {
    MutexLock lock(mutex_);
    postponed_.push_back(std::move(task));
    any_postponed_ = true;
  }
  // A thread that already waits would not see it. One that starts to wait from now on does.
  if (listening_ > 0) RunPostponed();
}

void EventLoop::RunPostponed() {
  if (!any_postponed_) return;
  std::vector<std::function<void()>> tasks;
  {
    MutexLock lock(mutex_);
    tasks.swap(postponed_);
    any_postponed_ = false;
  }
  for (const auto& task : tasks) task();
}

void EventLoop::EndCallerPolling() {
  if (caller_polls_until_.exchange(Deadline()) == Deadline()) return;
  MutexLock lock(mutex_);
  needed_.NotifyAll();
}

void EventLoop::Serve() {
  const std::chrono::microseconds poll_for(CoreCount() >= kCoresToSpareOne ? 1500 : 250);
  PollPolicy policy;
  void* tag = nullptr;
  bool ok = false;
  while (true) {
    ++listening_;
    RunPostponed();
    const Deadline now = RealNow();
    const Deadline poll_until =
        std::max(policy.polls() ? now + poll_for : now, chunk_due_by_.load());
    const bool open = Poll(tag, ok, poll_until) || queue_.Next(tag, ok);
    --listening_;
    if (!open) return;
    policy.Record(RealNow() < now + poll_for);
    RunTag(tag, ok);
    ParkWhileUnneeded();
  }
}

bool EventLoop::Poll(void*& tag, bool& ok, Deadline deadline) {
  while (true) {
    const Deadline now = RealNow();
    if (now >= deadline || now < all_threads_until_.load() || now < caller_polls_until_.load())
      return false;
    if (queue_.TryNext(tag, ok)) return true;
    std::this_thread::yield();  // The peer may be waiting for this very core.
  }
}

// A thread parks without a time limit only while another one listens, so one always remains.
void EventLoop::ParkWhileUnneeded() {
  if (RealNow() < all_threads_until_.load()) return;
  MutexLock lock(mutex_);
  while (!stopping_ && RealNow() >= all_threads_until_.load()) {
    if (listening_ > 0) {
      needed_.Wait(mutex_);
    } else if (RealNow() < caller_polls_until_.load()) {
      needed_.WaitForRealTime(mutex_, kParkFor);
    } else {
      return;
    }
  }
}

std::shared_ptr<void> EventLoop::KeepAlive() {
  MutexLock lock(mutex_);
  ++references_;
  return {this, [this](void*) {
            MutexLock release(mutex_);
            if (--references_ == 0) released_.NotifyAll();
          }};
}

}  // namespace sluice
