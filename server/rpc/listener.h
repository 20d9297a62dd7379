#pragma once

#include <grpcpp/impl/service_type.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>

#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/rpc/connection.h"
#include "transport/event_loop.h"
#include "transport/lane.h"

namespace sluice {

// The server's end of one call. On the wire a unary call is a stream of one message each way, and
// treating it so lets the server check the token before it reads anything.
class GrpcServerLane final : public ServerLane {
 public:
  using ServerLane::ServerLane;
  ~GrpcServerLane() override;

  // Call it first. The lane is charged to the connection, and reports its messages to it.
  void Attach(std::shared_ptr<Connection> connection);
  Connection& connection() const { return *connection_; }

  void Read(Callback done) override;
  void Write(grpc::ByteBuffer&& frame, bool more, Callback done) override;
  void Cancel() override { context_.TryCancel(); }
  void Finish(const absl::Status& status) override;
  std::string peer() const override;
  std::function<void()> Breaker() override;

  // Reads a unary call's request, and has `serve` take it from received(). If none comes, or the
  // server runs out of memory for it, this ends the call instead.
  void ReadRequest(std::function<void()> serve);

  // Ends the call well, with a last message. No write may be in flight.
  void Finish(const grpc::ByteBuffer& reply);

  const grpc::ServerContext& context() const { return context_; }

 private:
  friend class Listener;

  // Counts and unpacks the message that has arrived. Returns false if it cannot be used.
  bool TakeMessage();

  std::shared_ptr<Connection> connection_;
  // Whoever clears it answers the call.
  std::atomic<bool> awaits_request_ = false;
  grpc::ServerContext context_;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> stream_{&context_};
};

// A gRPC service whose methods take and return raw bytes.
class Listener : public grpc::Service {
 public:
  using Accept = std::function<void(const std::string& method, std::shared_ptr<GrpcServerLane>)>;

  Listener(const std::string& service, std::vector<std::string> methods, Accept accept);

  // Accepts calls until the server shuts down. `queue` is the loop's.
  void Start(EventLoop& loop, grpc::ServerCompletionQueue& queue);

 private:
  void AwaitCall(int method, EventLoop& loop, grpc::ServerCompletionQueue& queue);

  const std::vector<std::string> methods_;
  std::deque<std::string> paths_;  // gRPC keeps pointers to these.
  const Accept accept_;
};

}  // namespace sluice
