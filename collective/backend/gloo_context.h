#pragma once

#include <gloo/context.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <chrono>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/thread/mutex.h"

// A Gloo context that another thread can interrupt. Gloo ends a wait only when its timeout passes
// or its peer's socket closes, and misses even that in the middle of a message. So every buffer is
// wrapped in one that registers itself while it waits, and Interrupt aborts that wait.
namespace sluice::collective {

class InterruptibleTransport final : public gloo::transport::Context {
 public:
  explicit InterruptibleTransport(std::shared_ptr<gloo::transport::Context> inner)
      : Context(inner->rank, inner->size), inner_(std::move(inner)) {}

  std::unique_ptr<gloo::transport::Pair>& getPair(int peer) override {
    return inner_->getPair(peer);
  }
  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override {
    return inner_->createPair(peer);
  }
  std::unique_ptr<gloo::transport::UnboundBuffer> createUnboundBuffer(void* data,
                                                                      size_t bytes) override {
    return std::make_unique<WatchedBuffer>(*this, inner_->createUnboundBuffer(data, bytes));
  }

  // Makes the present wait, and all later ones, throw. Requires that the pairs exist.
  void Interrupt() {
    {
      const MutexLock lock(guard_);
      interrupted_ = true;
      if (waiting_ != nullptr) {
        waiting_->abortWaitRecv();
        waiting_->abortWaitSend();
      }
    }
    // A wait that times out closes every pair, which also ends attempts to connect.
    try {
      inner_->createUnboundBuffer(nullptr, 0)->waitRecv(std::chrono::milliseconds(1));
    } catch (const std::exception&) {
      return;
    }
  }

 private:
  using Inner = gloo::transport::UnboundBuffer;

  class WatchedBuffer final : public Inner {
   public:
    WatchedBuffer(InterruptibleTransport& transport, std::unique_ptr<Inner> inner)
        : Inner(inner->ptr, inner->size), transport_(transport), inner_(std::move(inner)) {}
    ~WatchedBuffer() override { transport_.SetWaiting(nullptr); }

    bool waitRecv(int* peer, std::chrono::milliseconds timeout) override {
      return Require(transport_.SetWaiting(inner_.get()) && inner_->waitRecv(peer, timeout));
    }
    bool waitSend(int* peer, std::chrono::milliseconds timeout) override {
      return Require(transport_.SetWaiting(inner_.get()) && inner_->waitSend(peer, timeout));
    }
    void abortWaitRecv() override { inner_->abortWaitRecv(); }
    void abortWaitSend() override { inner_->abortWaitSend(); }
    void send(int peer, uint64_t slot, size_t offset, size_t bytes) override {
      inner_->send(peer, slot, offset, bytes);
    }
    void recv(int peer, uint64_t slot, size_t offset, size_t bytes) override {
      inner_->recv(peer, slot, offset, bytes);
    }
    void recv(std::vector<int> peers, uint64_t slot, size_t offset, size_t bytes) override {
      inner_->recv(std::move(peers), slot, offset, bytes);
    }

   private:
    static bool Require(bool done) {
      if (!done) throw std::runtime_error("interrupted");
      return true;
    }

    InterruptibleTransport& transport_;
    const std::unique_ptr<Inner> inner_;
  };

  // Registers the buffer that waits now. Returns false if the context has been interrupted.
  bool SetWaiting(Inner* buffer) {
    const MutexLock lock(guard_);
    waiting_ = buffer;
    return !interrupted_;
  }

  const std::shared_ptr<gloo::transport::Context> inner_;

  Mutex guard_;
  Inner* waiting_ ABSL_GUARDED_BY(guard_) = nullptr;
  bool interrupted_ ABSL_GUARDED_BY(guard_) = false;
};

// Listens on `address`, with a pair for each other rank that has yet to connect.
class InterruptibleContext final : public gloo::Context {
 public:
  InterruptibleContext(int own_rank, int ranks, const std::string& address)
      : Context(own_rank, ranks) {
    // The watchdog enforces the deadlines, so Gloo's own timeout must never pass.
    setTimeout(std::chrono::hours(24 * 365));
    gloo::transport::tcp::attr attributes;
    attributes.hostname = address;
    device_ = gloo::transport::tcp::CreateDevice(attributes);
    std::shared_ptr<gloo::transport::Context> inner = device_->createContext(rank, size);
    inner->setTimeout(getTimeout());
    transportContext_ = std::make_shared<InterruptibleTransport>(std::move(inner));
    for (int peer = 0; peer < size; ++peer) {
      if (peer != rank) transportContext_->createPair(peer);
    }
  }

  void Interrupt() { static_cast<InterruptibleTransport&>(*transportContext_).Interrupt(); }
};

}  // namespace sluice::collective
