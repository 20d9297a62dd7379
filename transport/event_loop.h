#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/thread/mutex.h"
#include "transport/event_queue.h"

namespace sluice {

class Lane;

// The network threads, which run the callbacks of one EventQueue. Thread-safe.
//
// gRPC passes the sockets from one waiting thread to the next at every event, and a small call
// spends more time in those wake-ups than in work. So only one thread listens to the queue while
// one is enough, and it polls for a moment between events that follow each other closely. The
// others are parked: they sleep outside gRPC until UseAllThreads.
class EventLoop {
 public:
  // `queue` must outlive the loop, which shuts it down.
  explicit EventLoop(EventQueue& queue) : queue_(queue) {}
  // Waits until every KeepAlive reference has dropped, so cancel the lanes first.
  ~EventLoop();

  // Starts threads until there are that many.
  void Grow(int threads);

  // Has every thread listen for the next few milliseconds, because there is work for several.
  void UseAllThreads();
  // Does that if every unparked thread is inside a callback. Call it now and then.
  void UseAllThreadsIfBusy();
  // Unparks one thread if none listens. Call it before a callback that may take long.
  void EnsureListener();
  // Says that a chunk came or left. Several busy lanes get all threads. A single one is fastest
  // on a single thread, which polls for its next chunk.
  void NoteChunk(const Lane& lane);

  // Runs `task` on one of the threads. It must hold a KeepAlive reference, as every lane does.
  void Post(std::function<void()> task);

  // Has the calling thread poll the queue and run its callbacks until `done`, for at most `limit`.
  // The loop's own threads park meanwhile, and resume within two milliseconds of the end. Requires
  // a KeepAlive reference.
  void PollOnCaller(const std::function<bool()>& done, Clock::duration limit);
  // Has the threads that parked for PollOnCaller resume at once.
  void EndCallerPolling();

  // Runs `task` now or, inside PollOnCaller, before any thread next waits for an event. By then the
  // caller has often started its next call, whose write the task can share.
  void BeforeNextWait(std::function<void()> task);

  // Holds off the loop's destruction. gRPC aborts if an operation starts on a queue that is shut
  // down, so whoever may start one keeps such a reference.
  std::shared_ptr<void> KeepAlive();

 private:
  void Serve();
  // Whether an event came before the deadline. Leaves the polling to any other active thread.
  bool Poll(void*& tag, bool& ok, Deadline deadline);
  void RunPostponed();
  void ParkWhileUnneeded();

  EventQueue& queue_;
  std::atomic<int> listening_ = 0;  // The loop's threads that wait for an event.
  std::atomic<Deadline> all_threads_until_ = Deadline();
  std::atomic<Deadline> caller_polls_until_ = Deadline();
  std::atomic<Deadline> chunk_due_by_ = Deadline();
  std::atomic<const Lane*> last_chunk_lane_ = nullptr;  // Only compared.
  std::atomic<bool> any_postponed_ = false;

  Mutex mutex_;
  CondVar released_;
  CondVar needed_;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  int references_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::function<void()>> postponed_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
