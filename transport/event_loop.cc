#include "transport/event_loop.h"

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <utility>

#include "transport/poll_policy.h"

namespace sluice {
namespace {

constexpr std::chrono::milliseconds kRousedFor(5);
constexpr std::chrono::milliseconds kNap(1);
constexpr std::chrono::microseconds kPollFor(250);
constexpr std::chrono::milliseconds kPollForChunk(1);

thread_local const EventLoop* driven_here = nullptr;

bool TakeReadyEvent(grpc::CompletionQueue& queue, void*& tag, bool& ok) {
  return queue.AsyncNext(&tag, &ok, gpr_time_0(GPR_CLOCK_MONOTONIC)) ==
         grpc::CompletionQueue::GOT_EVENT;
}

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

void EventLoop::Post(std::function<void()> task) {
  const auto alarm = std::make_shared<grpc::Alarm>();
  alarm->Set(&queue_, gpr_time_0(GPR_CLOCK_MONOTONIC),
             Tag([alarm, task = std::move(task)](bool) { task(); }));
  Rouse();
}

void EventLoop::NoteChunk(const Lane& lane) {
  if (last_chunk_lane_.exchange(&lane) != &lane) return Rouse();
  chunk_due_by_ = Clock::now() + kPollForChunk;
}

void EventLoop::HandOver() {
  chunk_due_by_ = Deadline();
  if (listening_ > 0) return;
  MutexLock lock(mutex_);
  needed_.NotifyOne();
}

void EventLoop::CoverForBusyThreads() {
  if (listening_ == 0) Rouse();
}

void EventLoop::Drive(const std::function<bool()>& done, Deadline deadline) {
  driven_until_ = deadline;
  const EventLoop* const outer = std::exchange(driven_here, this);
  void* tag = nullptr;
  bool ok = false;
  while (!done()) {
    RunPostponed();
    if (TakeReadyEvent(queue_, tag, ok)) {
      RunTag(tag, ok);
    } else if (Clock::now() > deadline) {
      WakeNappers();
      break;
    } else {
      std::this_thread::yield();
    }
  }
  driven_here = outer;
}

void EventLoop::BeforeNextWait(std::function<void()> task) {
  if (driven_here != this) return task();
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

void EventLoop::WakeNappers() {
  if (driven_until_.exchange(Deadline()) == Deadline()) return;
  MutexLock lock(mutex_);
  needed_.NotifyAll();
}

void EventLoop::Serve() {
  PollPolicy policy;
  void* tag = nullptr;
  bool ok = false;
  while (true) {
    ++listening_;
    RunPostponed();
    const Deadline now = Clock::now();
    const Deadline poll_until =
        std::max(policy.polls() ? now + kPollFor : now, chunk_due_by_.load());
    const bool open = Poll(tag, ok, poll_until) || queue_.Next(&tag, &ok);
    --listening_;
    if (!open) return;
    policy.Record(Clock::now() < now + kPollFor);
    RunTag(tag, ok);
    StandByWhileUnneeded();
  }
}

bool EventLoop::Poll(void*& tag, bool& ok, Deadline deadline) {
  while (true) {
    const Deadline now = Clock::now();
    if (now >= deadline || now < roused_until_.load() || now < driven_until_.load()) return false;
    if (TakeReadyEvent(queue_, tag, ok)) return true;
    std::this_thread::yield();  // The peer may be waiting for this very core.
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
