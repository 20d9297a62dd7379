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
#include "transport/event_loop.h"
#include "transport/lane.h"

namespace sluice {

// The server's end of one call. On the wire a unary call is a stream of one message each way, and
// treating it so lets the server check the token before it reads anything.
class GrpcServerLane final : public ServerLane {
 public:
  using ServerLane::ServerLane;

  void Read(Callback done) override { stream_.Read(&received(), Hold(std::move(done))); }
  void Write(grpc::ByteBuffer&& frame, bool more, Callback done) override;
  void Cancel() override { context_.TryCancel(); }
  void Finish(const absl::Status& status) override;
  std::string peer() const override;

  // Ends the call well, with a last message. No write may be in flight.
  void Finish(const grpc::ByteBuffer& reply);

  const grpc::ServerContext& context() const { return context_; }

 private:
  friend class Listener;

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
