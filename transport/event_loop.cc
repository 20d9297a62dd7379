#include "transport/event_loop.h"

#include <grpcpp/completion_queue.h>

namespace sluice {
namespace {

constexpr std::chrono::milliseconds kRousedFor(5);
constexpr std::chrono::milliseconds kNap(1);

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
    while (leases_ > 0) released_.Wait(mutex_);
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

void EventLoop::Rouse() {
  const Deadline now = Clock::now();
  if (roused_until_.exchange(now + kRousedFor) > now) return;
  MutexLock lock(mutex_);
  needed_.NotifyAll();
}

void EventLoop::CoverForBusyThreads() {
  if (listening_ == 0) Rouse();
}

void EventLoop::Drive(const std::function<bool()>& done, Deadline deadline) {
  driven_until_ = deadline;
  void* tag = nullptr;
  bool ok = false;
  while (!done()) {
    if (queue_.AsyncNext(&tag, &ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
        grpc::CompletionQueue::GOT_EVENT) {
      RunTag(tag, ok);
    } else if (Clock::now() > deadline) {
      return WakeNappers();
    }
  }
}

void EventLoop::WakeNappers() {
  if (driven_until_.exchange(Deadline()) == Deadline()) return;
  MutexLock lock(mutex_);
  needed_.NotifyAll();
}

void EventLoop::Serve() {
  void* tag = nullptr;
  bool ok = false;
  while (true) {
    ++listening_;
    const bool open = queue_.Next(&tag, &ok);
    --listening_;
    if (!open) return;
    RunTag(tag, ok);
    StandByWhileUnneeded();
  }
}

// A thread leaves for long only while another one listens, so one always remains.
void EventLoop::StandByWhileUnneeded() {
  if (Clock::now() < roused_until_.load()) return;
  MutexLock lock(mutex_);
  while (!stopping_ && Clock::now() >= roused_until_.load()) {
    if (listening_ > 0) {
      needed_.Wait(mutex_);
    } else if (Clock::now() < driven_until_.load()) {
      needed_.WaitUntil(mutex_, Clock::now() + kNap);
    } else {
      return;
    }
  }
}

std::shared_ptr<void> EventLoop::Lease() {
  MutexLock lock(mutex_);
  ++leases_;
  return {this, [this](void*) {
            MutexLock release(mutex_);
            if (--leases_ == 0) released_.NotifyAll();
          }};
}

}  // namespace sluice
