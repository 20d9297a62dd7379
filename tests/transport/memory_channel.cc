#include "tests/transport/memory_channel.h"

#include <deque>
#include <utility>

#include "core/status.h"
#include "transport/event_loop.h"

namespace sluice::test {
namespace {

class MemoryChannel final : public Channel, public std::enable_shared_from_this<MemoryChannel> {
 public:
  explicit MemoryChannel(EventLoop& loop) : loop_(loop), keep_loop_alive_(loop.KeepAlive()) {}

  void set_peer(const std::shared_ptr<MemoryChannel>& peer) { peer_ = peer; }

  void Start(std::shared_ptr<Listener> listener) override {
    {
      MutexLock lock(mutex_);
      listener_ = std::move(listener);
      busy_receiving_ = false;
    }
    Later([](MemoryChannel& self) { self.AnnounceNext(); });
  }

  bool ready() const override {
    MutexLock lock(mutex_);
    return Ready();
  }

  bool TryReserve() override {
    MutexLock lock(mutex_);
    return Ready() && (reserved_ = true);
  }

  absl::Status Send(const Chunk& chunk, const Payload& from, uint64_t offset) override {
    const absl::StatusOr<Buffer> bytes = from.CopyToHost(offset, chunk.size);
    {
      MutexLock lock(mutex_);
      reserved_ = bytes.ok();
      unreceived_ += bytes.ok();
    }
    RETURN_IF_ERROR(bytes.status());
    if (const auto peer = peer_.lock()) peer->Arrive(chunk, *bytes);
    Later([chunk](MemoryChannel& self) {
      {
        MutexLock lock(self.mutex_);
        self.reserved_ = false;
      }
      self.listener_->OnChunkSent(chunk);
      self.listener_->OnReady(self);
    });
    return absl::OkStatus();
  }

  void Receive(const std::shared_ptr<ReceiveBuffer>& into, uint64_t offset) override {
    Later([into, offset](MemoryChannel& self) { self.Copy(into, offset); });
  }

  void Close() override {
    {
      MutexLock lock(mutex_);
      closed_ = true;
    }
    const auto peer = peer_.lock();
    if (peer == nullptr) return;
    {
      MutexLock lock(peer->mutex_);
      peer->peer_closed_ = true;
    }
    peer->Later([](MemoryChannel& self) { self.AnnounceNext(); });
  }

  void Wake() override {
    Later([](MemoryChannel& self) { self.listener_->OnReady(self); });
  }
  void ExpectLongCallback() override { loop_.EnsureListener(); }
  std::string_view kind() const override { return "memory"; }

 private:
  bool Ready() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return !closed_ && !reserved_ && unreceived_ < kMemoryChannelWindow;
  }

  void Later(std::function<void(MemoryChannel&)> task) {
    loop_.Post([self = shared_from_this(), task = std::move(task)] { task(*self); });
  }

  void Arrive(const Chunk& chunk, const Buffer& bytes) {
    {
      MutexLock lock(mutex_);
      arrived_.emplace_back(chunk, bytes);
    }
    Later([](MemoryChannel& self) { self.AnnounceNext(); });
  }

  void AnnounceNext() {
    Chunk chunk;
    bool broken = false;
    {
      MutexLock lock(mutex_);
      if (closed_ || busy_receiving_ || (arrived_.empty() && !peer_closed_)) return;
      busy_receiving_ = true;
      broken = closed_ = peer_closed_;
      if (!broken) chunk = arrived_.front().first;
    }
    if (broken) return listener_->OnBroken(Unavailable("the connection broke"));
    listener_->OnHeard();
    listener_->OnChunk(shared_from_this(), chunk);
  }

  void Copy(const std::shared_ptr<ReceiveBuffer>& into, uint64_t offset) {
    std::pair<Chunk, Buffer> next;
    {
      MutexLock lock(mutex_);
      next = std::move(arrived_.front());
      arrived_.pop_front();
    }
    if (into != nullptr) {
      const absl::Status copied =
          into->Fill([&](const Payload& payload) { return payload.Scatter(offset, next.second); });
      listener_->OnChunkReceived(*this, next.first, copied);
    }
    if (const auto peer = peer_.lock()) {
      peer->Later([](MemoryChannel& self) {
        {
          MutexLock lock(self.mutex_);
          --self.unreceived_;
        }
        self.listener_->OnReady(self);
      });
    }
    {
      MutexLock lock(mutex_);
      busy_receiving_ = false;
    }
    AnnounceNext();
  }

  EventLoop& loop_;
  const std::shared_ptr<void> keep_loop_alive_;
  std::weak_ptr<MemoryChannel> peer_;
  std::shared_ptr<Listener> listener_;  // Set by Start.

  mutable Mutex mutex_;
  std::deque<std::pair<Chunk, Buffer>> arrived_ ABSL_GUARDED_BY(mutex_);
  int unreceived_ ABSL_GUARDED_BY(mutex_) = 0;
  bool reserved_ ABSL_GUARDED_BY(mutex_) = false;
  bool busy_receiving_ ABSL_GUARDED_BY(mutex_) = true;  // Also until Start.
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  bool peer_closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace

ChannelEnds NewMemoryChannel(EventLoop& client_loop, EventLoop& server_loop) {
  const auto client = std::make_shared<MemoryChannel>(client_loop);
  const auto server = std::make_shared<MemoryChannel>(server_loop);
  client->set_peer(server);
  server->set_peer(client);
  return {client, server};
}

}  // namespace sluice::test
