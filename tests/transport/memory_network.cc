#include "tests/transport/memory_network.h"

#include <algorithm>
#include <stdexcept>
#include <thread>
#include <utility>

#include "core/status.h"
#include "transport/frame.h"

namespace sluice::test {

class MemoryNetwork::Queue final : public EventQueue {
 public:
  explicit Queue(MemoryNetwork& network) : network_(network) {
    MutexLock lock(network_.mutex_);
    network_.queues_.insert(this);
  }

  ~Queue() override {
    MutexLock lock(network_.mutex_);
    network_.queues_.erase(this);
  }

  bool Next(void*& tag, bool& ok) override {
    MutexLock lock(mutex_);
    while (tags_.empty() && !shut_down_) changed_.Wait(mutex_);
    return Take(tag, ok);
  }

  bool TryNext(void*& tag, bool& ok) override {
    MutexLock lock(mutex_);
    return Take(tag, ok);
  }

  void Post(std::function<void()> task) override {
    network_.events_.fetch_add(1, std::memory_order_relaxed);
    if (!Push(std::move(task))) throw std::logic_error("an event came after the shutdown");
  }

  void Shutdown() override {
    MutexLock lock(mutex_);
    shut_down_ = true;
    changed_.NotifyAll();
  }

  bool Push(std::function<void()> task) {
    MutexLock lock(mutex_);
    if (shut_down_) return false;
    network_.unfinished_.fetch_add(1, std::memory_order_relaxed);
    tags_.push_back(Tag([&network = network_, task = std::move(task)](bool) mutable {
      task();
      task = nullptr;  // Releasing a lane can cause further events.
      network.unfinished_.fetch_sub(1, std::memory_order_release);
    }));
    changed_.NotifyOne();
    return true;
  }

 private:
  bool Take(void*& tag, bool& ok) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (tags_.empty()) return false;
    tag = tags_.front();
    tags_.pop_front();
    return ok = true;
  }

  MemoryNetwork& network_;
  Mutex mutex_;
  CondVar changed_;
  std::deque<void*> tags_ ABSL_GUARDED_BY(mutex_);
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
};

// What the two ends of one lane share. Thread-safe.
class MemoryPipe {
 public:
  // A read or write in flight.
  struct Operation {
    std::shared_ptr<Lane> lane;
    EventQueue* queue = nullptr;
    Lane::Callback done;
  };

  MemoryPipe(std::function<bool(const grpc::ByteBuffer&)> pass,
             std::function<bool(Direction)> stalls_chunks)
      : pass_(std::move(pass)), stalls_chunks_(std::move(stalls_chunks)) {}

  void Read(Direction direction, Operation read) {
    MutexLock lock(mutex_);
    Begin(ways_[direction].read, std::move(read));
    Move();
  }

  void Write(Direction direction, grpc::ByteBuffer& frame, Operation write) {
    MutexLock lock(mutex_);
    Begin(ways_[direction].write, std::move(write));
    ways_[direction].unwritten.Swap(&frame);
    Move();
  }

  void Stall(Direction direction, bool stalled) {
    MutexLock lock(mutex_);
    ways_[direction].stalled = stalled;
    Move();
  }

  void Retry() {
    MutexLock lock(mutex_);
    Move();
  }

  // The first status stays.
  void End(const absl::Status& status) {
    MutexLock lock(mutex_);
    if (!std::exchange(ended_, true)) status_ = status;
    Move();
  }

  absl::Status status() {
    MutexLock lock(mutex_);
    return status_;
  }

  static void Complete(Operation& operation, bool ok) {
    if (!operation.done) return;
    EventQueue* const queue = operation.queue;
    queue->Post([finished = std::exchange(operation, {}), ok] { finished.done(ok); });
  }

 private:
  struct Way {
    bool stalled = false;
    Operation read;
    Operation write;
    grpc::ByteBuffer unwritten;
    std::deque<std::string> unread;
  };

  static void Begin(Operation& slot, Operation operation) {
    if (slot.done) throw std::logic_error("a lane has two reads or two writes in flight");
    slot = std::move(operation);
  }

  static bool IsChunk(const grpc::ByteBuffer& bytes) {
    const absl::StatusOr<ParsedFrame> parsed = ParseFrame(bytes);
    return parsed.ok() && parsed->frame.chunk_of() != 0;
  }

  // Finishes the operations that can finish.
  void Move() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (const Direction direction : {kToServer, kToClient}) {
      Way& way = ways_[direction];
      if (ended_ || !way.write.done || way.stalled) continue;
      if (stalls_chunks_(direction) && IsChunk(way.unwritten)) continue;
      if (!pass_(way.unwritten)) {
        ended_ = true;
        status_ = Unavailable("the lane was cut");
        break;
      }
      SliceReader reader(way.unwritten);
      std::string& bytes = way.unread.emplace_back(reader.remaining(), '\0');
      reader.Read(bytes.data(), bytes.size());
      reader = {};
      way.unwritten.Clear();
      Complete(way.write, true);
    }
    for (Way& way : ways_) {
      if (ended_) {
        way.unwritten.Clear();
        Complete(way.write, false);
        Complete(way.read, false);
      } else if (way.read.done && !way.unread.empty()) {
        Deliver(way.unread.front(), way.read.lane->received());
        way.unread.pop_front();
        Complete(way.read, true);
      }
    }
  }

  // gRPC counts references to slices where ThreadSanitizer cannot see it, so no reference may stay
  // on this thread once another can have the frame.
  static void Deliver(const std::string& bytes, grpc::ByteBuffer& to) {
    const grpc::Slice slice(bytes);
    grpc::ByteBuffer(&slice, 1).Swap(&to);
  }

  const std::function<bool(const grpc::ByteBuffer&)> pass_;
  const std::function<bool(Direction)> stalls_chunks_;
  Mutex mutex_;
  std::array<Way, 2> ways_ ABSL_GUARDED_BY(mutex_);
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

namespace {

// `End` is ClientLane or ServerLane, and `kOut` the direction in which it writes.
template <typename End, Direction kOut>
class MemoryLane : public End {
 public:
  MemoryLane(EventLoop& loop, EventQueue& queue, std::shared_ptr<MemoryPipe> pipe)
      : End(loop), queue_(queue), pipe_(std::move(pipe)) {}
  ~MemoryLane() override { MemoryLane::Cancel(); }

  void Read(Lane::Callback done) override {
    pipe_->Read(kOut == kToServer ? kToClient : kToServer, NewOperation(std::move(done)));
  }
  void Write(grpc::ByteBuffer&& frame, bool, Lane::Callback done) override {
    pipe_->Write(kOut, frame, NewOperation(std::move(done)));
  }
  void Cancel() override { pipe_->End(absl::CancelledError()); }

 protected:
  MemoryPipe::Operation NewOperation(Lane::Callback done) {
    return {this->shared_from_this(), &queue_, std::move(done)};
  }

  EventQueue& queue_;
  const std::shared_ptr<MemoryPipe> pipe_;
};

class MemoryClientLane final : public MemoryLane<ClientLane, kToServer> {
 public:
  MemoryClientLane(EventLoop& loop, EventQueue& queue, std::shared_ptr<MemoryPipe> pipe,
                   std::string peer)
      : MemoryLane(loop, queue, std::move(pipe)), peer_(std::move(peer)) {}

  std::string peer() const override { return peer_; }
  void Start(Callback done) override {
    MemoryPipe::Operation start = NewOperation(std::move(done));
    MemoryPipe::Complete(start, pipe_->status().ok());
  }
  void Finish(std::function<void(const absl::Status&)> done) override {
    Read([this, done = std::move(done)](bool) { done(pipe_->status()); });
  }

 private:
  const std::string peer_;
};

class MemoryServerLane final : public MemoryLane<ServerLane, kToClient> {
 public:
  using MemoryLane::MemoryLane;

  void Finish(const absl::Status& status) override { pipe_->End(status); }
  std::string peer() const override { return "memory:0"; }
};

}  // namespace

MemoryHost::MemoryHost(MemoryNetwork& network, int threads)
    : queue(network.NewQueue()), loop(*queue) {
  loop.Grow(threads);
}

void MemoryRoute::Listen(MemoryHost& host, Accept accept) {
  MutexLock lock(mutex_);
  host_ = &host;
  accept_ = std::move(accept);
}

void MemoryRoute::StopListening() {
  {
    MutexLock lock(mutex_);
    host_ = nullptr;
  }
  Cut();
}

void MemoryRoute::Stall(Direction direction, bool stalled) {
  MutexLock lock(mutex_);
  stalled_[direction] = stalled;
  for (const auto& pipe : Pipes()) pipe->Stall(direction, stalled);
}

void MemoryRoute::StallChunks(bool stalled) {
  MutexLock lock(mutex_);
  for (std::atomic<uint64_t>& from : stall_from_) from = stalled ? 0 : UINT64_MAX;
  for (const auto& pipe : Pipes()) pipe->Retry();
}

void MemoryRoute::set_peer(std::string peer) {
  MutexLock lock(mutex_);
  peer_ = std::move(peer);
}

void MemoryRoute::Cut() {
  MutexLock lock(mutex_);
  for (const auto& pipe : Pipes()) pipe->End(Unavailable("the lane was cut"));
}

v1::Hello MemoryRoute::hello() const {
  MutexLock lock(hello_mutex_);
  return hello_;
}

std::shared_ptr<ClientLane> MemoryRoute::NewLane(EventLoop& loop, EventQueue& queue) {
  const auto pipe = std::make_shared<MemoryPipe>(
      [this](const grpc::ByteBuffer& bytes) { return Pass(bytes); },
      [this](Direction way) {
        return chunks_.load(std::memory_order_relaxed) >= stall_from_[way];
      });
  MutexLock lock(mutex_);
  ++dials_;
  if (host_ == nullptr) {
    pipe->End(Unavailable("nothing listens there"));
  } else {
    for (const Direction way : {kToServer, kToClient}) pipe->Stall(way, stalled_[way]);
    pipes_.push_back(pipe);
    host_->queue->Post([accept = accept_, lane = std::make_shared<MemoryServerLane>(
                                              host_->loop, *host_->queue, pipe)] { accept(lane); });
  }
  return std::make_shared<MemoryClientLane>(loop, queue, pipe, peer_);
}

bool MemoryRoute::Pass(const grpc::ByteBuffer& bytes) {
  const absl::StatusOr<ParsedFrame> parsed = ParseFrame(bytes);
  if (!parsed.ok()) return true;
  const v1::Frame& frame = parsed->frame;
  if (frame.has_request()) requests_.fetch_add(1, std::memory_order_relaxed);
  if (frame.has_hello()) {
    MutexLock lock(hello_mutex_);
    hello_ = frame.hello();
  }
  if (frame.chunk_of() == 0) return true;
  const uint64_t count = chunks_.fetch_add(1, std::memory_order_relaxed) + 1;
  const uint64_t every = cut_every_;
  return every == 0 || count % every != 0;
}

std::vector<std::shared_ptr<MemoryPipe>> MemoryRoute::Pipes() {
  std::vector<std::shared_ptr<MemoryPipe>> pipes;
  for (const std::weak_ptr<MemoryPipe>& weak : pipes_) {
    if (std::shared_ptr<MemoryPipe> pipe = weak.lock()) pipes.push_back(std::move(pipe));
  }
  return pipes;
}

MemoryRoute& MemoryNetwork::AddRoute() {
  MutexLock lock(mutex_);
  return routes_.emplace_back(Cat("memory-", routes_.size(), ":1"));
}

std::unique_ptr<Dialer> MemoryNetwork::NewDialer() {
  std::unique_ptr<EventQueue> queue = NewQueue();
  auto new_lane = [this, events = queue.get()](EventLoop& loop, const std::string& address,
                                               const std::string&) {
    MemoryRoute* found = nullptr;
    {
      MutexLock lock(mutex_);
      for (MemoryRoute& route : routes_) {
        if (route.address() == address) found = &route;
      }
    }
    if (found == nullptr) throw std::logic_error("no route has the address " + address);
    return found->NewLane(loop, *events);
  };
  return std::make_unique<Dialer>(std::move(queue), new_lane);
}

std::unique_ptr<EventQueue> MemoryNetwork::NewQueue() { return std::make_unique<Queue>(*this); }

void MemoryNetwork::AwaitIdle() {
  {
    // A loop starts the reads that it has put off before it takes another event.
    MutexLock lock(mutex_);
    for (Queue* queue : queues_) queue->Push([] {});
  }
  if (!SpinUntil([this] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    throw std::runtime_error("the network does not come to rest");
  }
}

bool SpinUntil(const std::function<bool()>& condition) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > end) return false;
    std::this_thread::yield();
  }
  return true;
}

}  // namespace sluice::test
