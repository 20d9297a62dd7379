#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "core/descriptor.h"
#include "core/thread/mutex.h"

namespace sluice {

class Socket;

// The threads that serve the sockets which gRPC does not own. The kernel hands each event to one of
// them, so they need none of an EventLoop's care about who listens. Thread-safe.
class SocketThreads {
 public:
  SocketThreads();
  ~SocketThreads() { Stop(); }

  // Shuts all sockets down, runs the callbacks that this sets off, and ends the threads.
  void Stop();

  // There are this many threads from the first Adopt on. It never lowers the number.
  void Grow(int threads);
  // `fd` must not block.
  absl::StatusOr<std::shared_ptr<Socket>> Adopt(Descriptor fd);

  // Says that a small call has just ended. If that was beside bulk data, the threads offer their
  // core to others after every transfer for a while. On a busy machine the next small call would
  // otherwise wait for their turns to end, and offering it always would slow them by an eighth.
  void NoteSmallCall();

 private:
  friend class Socket;
  struct Shared;

  const std::shared_ptr<Shared> shared_;
};

// A connection with room for two callbacks, its reader's and its writer's. Each runs once, on one
// of the threads, and possibly before there is anything to do. Thread-safe.
class Socket {
 public:
  using Callback = std::function<void()>;

  Socket(std::shared_ptr<SocketThreads::Shared> threads, uint64_t id, Descriptor fd)
      : threads_(std::move(threads)), id_(id), fd_(std::move(fd)) {}
  ~Socket();

  int fd() const { return fd_.get(); }

  // The end of the connection counts as readable and writable. Each of these replaces the earlier
  // callback of its side, and none runs it itself.
  void WhenReadable(Callback reader);
  // For a reader whose next step may need no bytes from the socket.
  void WhenReadableOrWritable(Callback reader);
  void WhenWritable(Callback writer);

  // Ends the connection both ways.
  void Shutdown() const;
  // If so, a callback that could go on for long should return and queue again.
  bool all_threads_busy() const;
  // Call it after moving bytes. See NoteSmallCall.
  void GiveWayToSmallCalls() const;

 private:
  friend struct SocketThreads::Shared;

  struct Side {
    Callback callback;
    uint32_t events = 0;
  };

  void Await(Side& side, uint32_t events, Callback callback);
  void Arm() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnEvents(uint32_t events);

  const std::shared_ptr<SocketThreads::Shared> threads_;
  const uint64_t id_;
  const Descriptor fd_;

  // Guards the two sides as well.
  Mutex mutex_;
  Side reader_;
  Side writer_;
  bool writer_went_last_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sluice
