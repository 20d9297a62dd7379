#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "core/mutex.h"

namespace grpc {
class CompletionQueue;
}

namespace sluice {

// A tag for a gRPC operation. The loop calls `callback` once, with whether the operation succeeded.
inline void* Tag(std::function<void(bool ok)> callback) {
  return new std::function<void(bool)>(std::move(callback));
}

// Threads that run the callbacks of one completion queue. Thread-safe.
class EventLoop {
 public:
  // `queue` must outlive the loop, which shuts it down.
  explicit EventLoop(grpc::CompletionQueue& queue) : queue_(queue) {}
  // Waits until every lease has dropped, so cancel their streams first.
  ~EventLoop();

  grpc::CompletionQueue& queue() const { return queue_; }

  // Starts threads until there are that many.
  void Grow(int threads);

  // gRPC aborts if an operation starts on a queue that is shut down, so each stream holds a lease.
  std::shared_ptr<void> Lease();

 private:
  grpc::CompletionQueue& queue_;

  Mutex mutex_;
  CondVar released_;
  int leases_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<std::thread> threads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
