#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace sluice {

class EventLoop;

// Either end of one gRPC stream, which carries frames in order both ways. At most one read and one
// write may be in flight. Each keeps the lane alive, and its callback runs once, on the event loop.
class Lane : public std::enable_shared_from_this<Lane> {
 public:
  using Callback = std::function<void(bool ok)>;

  explicit Lane(EventLoop& loop);
  virtual ~Lane() = default;

  // On success the frame is in received().
  virtual void Read(Callback done) = 0;
  // The lane may read the memory that `frame` refers to until `done` runs. `more` promises that
  // another write follows, so that both can share a system call.
  virtual void Write(grpc::ByteBuffer&& frame, bool more, Callback done) = 0;
  // Fails the operations in flight and all later ones. Thread-safe.
  virtual void Cancel() = 0;
  // The numeric HOST:PORT of the other end, once a frame has come.
  virtual std::string peer() const = 0;

  EventLoop& loop() const { return loop_; }
  grpc::ByteBuffer& received() { return received_; }

 protected:
  // A tag that holds this lane until `done` has run.
  void* Hold(Callback done);

 private:
  EventLoop& loop_;
  const std::shared_ptr<void> keep_loop_alive_;
  grpc::ByteBuffer received_;
};

// Turns gRPC's name of a peer, such as "ipv6:%5B::1%5D:4711", into HOST:PORT.
std::string AddressOfGrpcPeer(std::string_view uri);

// The end that opens the stream.
class ClientLane : public Lane {
 public:
  using Lane::Lane;

  // Connects. Reads and writes may begin once that has succeeded.
  virtual void Start(Callback done) = 0;
  // Gives the status with which the stream ends. No frame may be on its way here any more.
  virtual void Finish(std::function<void(const absl::Status&)> done) = 0;
};

// The end that accepts the stream.
class ServerLane : public Lane {
 public:
  using Lane::Lane;

  // Ends the stream, and tells the client why. No write may be in flight.
  virtual void Finish(const absl::Status& status) = 0;
  // Returns a function that breaks the lane and frees all that was written to it, even if the
  // client has stopped reading. It does not block, and may outlive the lane.
  virtual std::function<void()> Breaker();

  // Keeps `what` for as long as the lane exists. One thread at a time may call it.
  void Keep(std::shared_ptr<void> what) { kept_.push_back(std::move(what)); }

 private:
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace sluice
