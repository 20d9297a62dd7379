#include "server/rpc/listener.h"

#include <grpcpp/completion_queue.h>

#include "core/log.h"
#include "core/status.h"
#include "server/rpc/compression.h"

namespace sluice {

GrpcServerLane::~GrpcServerLane() {
  if (connection_ != nullptr) connection_->OnLaneEnded();
}

void GrpcServerLane::Attach(std::shared_ptr<Connection> connection) {
  connection_ = std::move(connection);
  connection_->OnLaneOpened();
  auto entry = connection_->account().NewEntry();
  entry->Add(kBytesOfLane);
  Keep(std::move(entry));
}

void GrpcServerLane::Read(Callback done) {
  stream_.Read(&received(), Tag([this, self = shared_from_this(), done = std::move(done)](bool ok) {
    done(ok && TakeMessage());
  }));
}

bool GrpcServerLane::TakeMessage() {
  if (connection_ == nullptr) return true;
  connection_->OnDelivered(received().Length());
  const absl::Status status = Decompress(received(), connection_->account(),
                                         connection_->authenticated() ? INT32_MAX : kMiB);
  if (status.ok()) return true;
  received().Clear();
  if (awaits_request_.exchange(false)) {
    Finish(status);
  } else {
    LogWarning(Cat("closing a lane of ", peer(), ": ", status.message()));
  }
  return false;
}

void GrpcServerLane::ReadRequest(std::function<void()> serve) {
  awaits_request_ = true;
  auto refuse = std::make_shared<Connection::Refuse>(
      [this, weak = weak_from_this()](const absl::Status& why) {
        const std::shared_ptr<Lane> alive = weak.lock();
        if (alive == nullptr || !awaits_request_.exchange(false)) return false;
        Finish(why);
        return true;
      });
  Read([this, refuse, serve = std::move(serve)](bool ok) {
    if (awaits_request_.exchange(false)) ok ? serve() : Finish(InvalidArgument("no request came"));
  });
  connection_->AddUnreadCall(refuse);
}

std::function<void()> GrpcServerLane::Breaker() {
  return [connection = connection_] { connection->account().Evict(); };
}

void GrpcServerLane::Write(grpc::ByteBuffer&& frame, bool more, Callback done) {
  if (connection_ != nullptr) connection_->OnWritten(frame.Length());
  grpc::WriteOptions options;
  if (more) options.set_buffer_hint();
  stream_.Write(frame, options, Hold(std::move(done)));
}

void GrpcServerLane::Finish(const absl::Status& status) {
  // The message travels in a header, and gRPC refuses large ones.
  constexpr size_t kMaxMessageBytes = 2000;
  const grpc::Status sent(static_cast<grpc::StatusCode>(status.code()),
                          std::string(status.message().substr(0, kMaxMessageBytes)));
  stream_.Finish(sent, Hold([](bool) {}));
}

void GrpcServerLane::Finish(const grpc::ByteBuffer& reply) {
  if (connection_ != nullptr) connection_->OnWritten(reply.Length());
  stream_.WriteAndFinish(reply, {}, grpc::Status::OK, Hold([](bool) {}));
}

std::string GrpcServerLane::peer() const { return AddressOfGrpcPeer(context_.peer()); }

Listener::Listener(const std::string& service, std::vector<std::string> methods, Accept accept)
    : methods_(std::move(methods)), accept_(std::move(accept)) {
  for (const std::string& method : methods_) {
    const std::string& path = paths_.emplace_back('/' + service).append("/").append(method);
    AddMethod(new grpc::internal::RpcServiceMethod(
        path.c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRaw(static_cast<int>(paths_.size()) - 1);
  }
}

void Listener::Start(EventLoop& loop, grpc::ServerCompletionQueue& queue) {
  for (int method = 0; method < methods_.size(); ++method) AwaitCall(method, loop, queue);
}

void Listener::AwaitCall(int method, EventLoop& loop, grpc::ServerCompletionQueue& queue) {
  auto lane = std::make_shared<GrpcServerLane>(loop);
  RequestAsyncBidiStreaming(method, &lane->context_, &lane->stream_, &queue, &queue,
                            Tag([this, lane, method, &loop, &queue](bool ok) {
                              if (!ok) return;
                              AwaitCall(method, loop, queue);
                              loop.UseAllThreads();
                              accept_(methods_[method], lane);
                            }));
}

}  // namespace sluice
