#pragma once

#include <functional>
#include <memory>

namespace grpc {
class CompletionQueue;
}

namespace sluice {

// Wraps the callback of an asynchronous operation as the pointer that an EventQueue carries. The
// event loop calls it once, with whether the operation succeeded, and frees it.
inline void* Tag(std::function<void(bool ok)> callback) {
  return new std::function<void(bool)>(std::move(callback));
}

// The finished operations whose callbacks an EventLoop has yet to run. Thread-safe.
class EventQueue {
 public:
  virtual ~EventQueue() = default;

  // Waits for an event. Returns false once the queue is shut down and empty.
  virtual bool Next(void*& tag, bool& ok) = 0;
  // Takes an event only if one is ready.
  virtual bool TryNext(void*& tag, bool& ok) = 0;
  // Adds an event that runs `task`.
  virtual void Post(std::function<void()> task) = 0;
  // No operation may start afterwards.
  virtual void Shutdown() = 0;
};

// gRPC's completion queue. A thread that takes events from it also does gRPC's socket I/O.
class GrpcEventQueue final : public EventQueue {
 public:
  explicit GrpcEventQueue(std::unique_ptr<grpc::CompletionQueue> queue);
  ~GrpcEventQueue() override;

  bool Next(void*& tag, bool& ok) override;
  bool TryNext(void*& tag, bool& ok) override;
  void Post(std::function<void()> task) override;
  void Shutdown() override;

 private:
  const std::unique_ptr<grpc::CompletionQueue> queue_;
};

}  // namespace sluice
