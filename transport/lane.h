#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <memory>

namespace sluice {

class EventLoop;

// Either end of one gRPC stream. At most one read and one write may be in flight; each keeps the
// lane alive, and its callback runs on the event loop.
class Lane : public std::enable_shared_from_this<Lane> {
 public:
  using Callback = std::function<void(bool ok)>;

  explicit Lane(EventLoop& loop);
  virtual ~Lane() = default;

  // On success the frame is in received().
  virtual void Read(Callback done) = 0;
  // `more` promises that another write follows, so that both can share a system call.
  virtual void Write(const grpc::ByteBuffer& frame, bool more, Callback done) = 0;
  // Fails the operations in flight and all later ones. Thread-safe.
  virtual void Cancel() = 0;

  EventLoop& loop() const { return loop_; }
  grpc::ByteBuffer& received() { return received_; }

 protected:
  // A tag that holds this lane until `done` has run.
  void* Hold(Callback done);

 private:
  EventLoop& loop_;
  const std::shared_ptr<void> lease_;
  grpc::ByteBuffer received_;
};

}  // namespace sluice
