#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/thread/mutex.h"

namespace grpc {
class CompletionQueue;
}

namespace sluice {

class Lane;

// A tag for a gRPC operation. The loop calls `callback` once, with whether the operation succeeded.
inline void* Tag(std::function<void(bool ok)> callback) {
  return new std::function<void(bool)>(std::move(callback));
}

// Threads that run the callbacks of one completion queue. Thread-safe.
//
// gRPC passes the sockets from one waiting thread to the next at every event, and a small call
// spends more time in those wake-ups than in work. So threads that are not needed stand by outside
// gRPC, and the one that remains polls for a moment between events that follow each other closely.
class EventLoop {
 public:
  // `queue` must outlive the loop, which shuts it down.
  explicit EventLoop(grpc::CompletionQueue& queue) : queue_(queue) {}
  // Waits until every lease has dropped, so cancel their streams first.
  ~EventLoop();

  grpc::CompletionQueue& queue() const { return queue_; }

  // Starts threads until there are that many.
  void Grow(int threads);

  // Says that there is work for every thread, for the next moments.
  void Rouse();
  // Runs `task` on one of the threads. It must hold a lease.
  void Post(std::function<void()> task);
  // Says that a chunk came or left. Several busy lanes rouse the threads. A single one is fastest
  // on a single thread, which polls for its next chunk.
  void NoteChunk(const Lane& lane);
  // Has another thread take the events, before a callback that may be long.
  void HandOver();
  // Rouses the others if no thread is free to take an event. Call it now and then.
  void CoverForBusyThreads();

  // Runs callbacks on this thread, without sleeping, until `done` or the deadline, while the loop's
  // own threads stand by. They return within two milliseconds. Requires a lease.
  void Drive(const std::function<bool()>& done, Deadline deadline);

  // Has them return now.
  void WakeNappers();

  // Runs `task` now, or if this thread drives the loop, before any thread next waits for an event.
  // By then the driver has often started its next call, whose write the task can share.
  void BeforeNextWait(std::function<void()> task);

  // gRPC aborts if an operation starts on a queue that is shut down, so each stream holds a lease.
  std::shared_ptr<void> Lease();

 private:
  void Serve();
  // Whether an event came before the deadline. Leaves the polling to any other active thread.
  bool Poll(void*& tag, bool& ok, Deadline deadline);
  void RunPostponed();
  void StandByWhileUnneeded();

  grpc::CompletionQueue& queue_;
  std::atomic<int> listening_ = 0;  // The loop's threads that wait for an event.
  std::atomic<Deadline> roused_until_ = Deadline();
  std::atomic<Deadline> driven_until_ = Deadline();
  std::atomic<Deadline> chunk_due_by_ = Deadline();
  std::atomic<const Lane*> last_chunk_lane_ = nullptr;  // Only compared.
  std::atomic<bool> any_postponed_ = false;

  Mutex mutex_;
  CondVar released_;
  CondVar needed_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  int leases_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::function<void()>> postponed_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
