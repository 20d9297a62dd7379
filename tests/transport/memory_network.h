#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "transport/dialer.h"
#include "transport/lane.h"

// Lanes that stay inside the process. They use none of gRPC's threads, queues or sockets, which
// ThreadSanitizer cannot see into, and a test decides when they stall or break.
namespace sluice::test {

class MemoryNetwork;
class MemoryPipe;

// An event loop and its queue, on a MemoryNetwork.
struct MemoryHost {
  MemoryHost(MemoryNetwork& network, int threads);

  const std::unique_ptr<EventQueue> queue;
  EventLoop loop;
};

enum Direction { kToServer, kToClient };

// One address that clients can dial, and the faults of the lanes that they open to it. Thread-safe.
class MemoryRoute {
 public:
  using Accept = std::function<void(const std::shared_ptr<ServerLane>&)>;

  explicit MemoryRoute(std::string address) : address_(std::move(address)) {}

  const std::string& address() const { return address_; }

  // `accept` gets each new lane, on a thread of `host`.
  void Listen(MemoryHost& host, Accept accept);
  // Cuts the lanes, and refuses new ones.
  void StopListening();

  // While set, writes in that direction do not finish, and their bytes are not read from the
  // sender's memory, as when a socket is full. It holds for new lanes too.
  void Stall(Direction direction, bool stalled);
  // The same for chunks alone, in both directions.
  void StallChunks(bool stalled);
  // Stalls the client's chunks once that many more have passed either way, until StallChunks.
  void StallUploadAfter(uint64_t more) { stall_from_[kToServer] = chunks_ + more; }
  // Breaks every lane, with the frames that are on their way.
  void Cut();
  // Breaks the lane that carries every n-th chunk, in place of delivering it. 0 stops that.
  void CutEvery(uint64_t chunks) { cut_every_ = chunks; }

  // What new lanes take for the address of their server. Nothing listens on the first.
  void set_peer(std::string peer);

  // Attempts to open a lane, also those that were refused.
  int dials() const { return dials_; }
  int requests() const { return requests_; }
  uint64_t chunks() const { return chunks_; }
  // The newest Hello.
  v1::Hello hello() const;

  std::shared_ptr<ClientLane> NewLane(EventLoop& loop, EventQueue& queue);

 private:
  // Counts a frame, and returns whether it gets through.
  bool Pass(const grpc::ByteBuffer& bytes);
  std::vector<std::shared_ptr<MemoryPipe>> Pipes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string address_;
  std::atomic<int> dials_ = 0;
  std::atomic<int> requests_ = 0;
  std::atomic<uint64_t> chunks_ = 0;
  std::atomic<uint64_t> cut_every_ = 0;
  // For each direction, the count of chunks from which they stall.
  std::array<std::atomic<uint64_t>, 2> stall_from_ = {UINT64_MAX, UINT64_MAX};

  Mutex mutex_;
  MemoryHost* host_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::string peer_ ABSL_GUARDED_BY(mutex_) = "127.0.0.1:0";
  Accept accept_ ABSL_GUARDED_BY(mutex_);
  std::array<bool, 2> stalled_ ABSL_GUARDED_BY(mutex_) = {};
  std::vector<std::weak_ptr<MemoryPipe>> pipes_ ABSL_GUARDED_BY(mutex_);

  mutable Mutex hello_mutex_;
  v1::Hello hello_ ABSL_GUARDED_BY(hello_mutex_);
};

// Must outlive its hosts and dialers. Thread-safe.
class MemoryNetwork {
 public:
  MemoryRoute& AddRoute();
  // It reaches the addresses of this network's routes, and no others.
  std::unique_ptr<Dialer> NewDialer();
  std::unique_ptr<EventQueue> NewQueue();

  // Waits until no event is queued or running.
  void AwaitIdle();
  // How many events there have been, besides those that AwaitIdle makes.
  uint64_t events() const { return events_; }

 private:
  class Queue;

  // Both are updated so as not to order the threads that run events, which would hide their races.
  std::atomic<int> unfinished_ = 0;
  std::atomic<uint64_t> events_ = 0;

  Mutex mutex_;
  std::deque<MemoryRoute> routes_ ABSL_GUARDED_BY(mutex_);
  std::set<Queue*> queues_ ABSL_GUARDED_BY(mutex_);
};

// Yields until `condition` holds, for what sends no event. Gives up after a minute of real time.
[[nodiscard]] bool SpinUntil(const std::function<bool()>& condition);

}  // namespace sluice::test
