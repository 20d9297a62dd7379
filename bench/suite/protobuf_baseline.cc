#include "bench/suite/protobuf_baseline.h"

#include <grpcpp/grpcpp.h>

#include <array>
#include <climits>
#include <cstring>
#include <unordered_map>

#include "bench/suite/baseline.grpc.pb.h"
#include "core/endpoint.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/thread/mutex.h"

namespace sluice::bench {
namespace {

using Row = std::array<float, kRowWidth>;

std::span<const int64_t> IdsOf(const Blob& blob) {
  return {reinterpret_cast<const int64_t*>(blob.ids().data()), blob.ids().size() / sizeof(int64_t)};
}

class PlainService final : public Plain::Service {
 public:
  grpc::Status Put(grpc::ServerContext*, const Blob* request, Blob*) override {
    MutexLock lock(mutex_);
    blobs_[request->name()] = request->data();
    return grpc::Status::OK;
  }

  grpc::Status Get(grpc::ServerContext*, const Blob* request, Blob* reply) override {
    MutexLock lock(mutex_);
    reply->set_data(blobs_[request->name()]);
    return grpc::Status::OK;
  }

  grpc::Status PullRows(grpc::ServerContext*, const Blob* request, Blob* reply) override {
    std::string& data = *reply->mutable_data();
    data.reserve(IdsOf(*request).size() * sizeof(Row));
    MutexLock lock(mutex_);
    for (const int64_t id : IdsOf(*request)) {
      data.append(reinterpret_cast<const char*>(rows_[id].data()), sizeof(Row));
    }
    return grpc::Status::OK;
  }

  grpc::Status PushRows(grpc::ServerContext*, const Blob* request, Blob*) override {
    if (request->data().size() != IdsOf(*request).size() * sizeof(Row)) {
      return {grpc::INVALID_ARGUMENT, "one row is needed for each id"};
    }
    const auto* gradient = reinterpret_cast<const float*>(request->data().data());
    MutexLock lock(mutex_);
    for (const int64_t id : IdsOf(*request)) {
      for (float& weight : rows_[id]) weight -= kRate * *gradient++;
    }
    return grpc::Status::OK;
  }

 private:
  Mutex mutex_;
  std::unordered_map<std::string, std::string> blobs_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<int64_t, Row> rows_ ABSL_GUARDED_BY(mutex_);
};

Buffer BytesOf(std::string& field) { return {field.data(), field.size(), Place::Host(), nullptr}; }

}  // namespace

absl::StatusOr<std::shared_ptr<void>> ServeProtobuf(const std::string& host, int& port) {
  struct Running {
    PlainService service;
    std::unique_ptr<grpc::Server> server;
  };
  auto running = std::make_shared<Running>();
  grpc::ServerBuilder builder;
  builder.AddListeningPort(HostPort{host, 0}.ToString(), grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(INT_MAX);
  running->server = builder.RegisterService(&running->service).BuildAndStart();
  if (running->server == nullptr) return Unavailable("cannot listen on ", host);
  return running;
}

struct ProtobufClient::State {
  using Method = grpc::Status (Plain::Stub::*)(grpc::ClientContext*, const Blob&, Blob*);

  absl::Status Call(Method method, const std::string& name, const Buffer& ids, const Buffer& from,
                    const Buffer& to) {
    request.set_name(name);
    request.mutable_ids()->assign(reinterpret_cast<const char*>(ids.data()), ids.size());
    if (from.place().is_cuda()) {
      request.mutable_data()->resize(from.size());
      RETURN_IF_ERROR(CopySettledBytes(BytesOf(*request.mutable_data()), from));
    } else {
      request.mutable_data()->assign(reinterpret_cast<const char*>(from.data()), from.size());
    }
    grpc::ClientContext context;
    context.set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(2));
    const grpc::Status status = (*stub.*method)(&context, request, &reply);
    if (!status.ok()) return Unavailable("the protobuf baseline: ", status.error_message());
    if (reply.data().size() != to.size()) return DataLoss("the protobuf baseline lost bytes");
    return CopySettledBytes(to, BytesOf(*reply.mutable_data()));
  }

  std::unique_ptr<Plain::Stub> stub;
  Blob request;
  Blob reply;
};

ProtobufClient::ProtobufClient(const std::string& address) : state_(std::make_unique<State>()) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(INT_MAX);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  state_->stub = Plain::NewStub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
}

ProtobufClient::~ProtobufClient() = default;

absl::Status ProtobufClient::Put(const std::string& name, const Buffer& from) {
  return state_->Call(&Plain::Stub::Put, name, {}, from, {});
}

absl::Status ProtobufClient::Get(const std::string& name, const Buffer& to) {
  return state_->Call(&Plain::Stub::Get, name, {}, {}, to);
}

absl::Status ProtobufClient::PullRows(const Buffer& ids, const Buffer& to) {
  return state_->Call(&Plain::Stub::PullRows, "", ids, {}, to);
}

absl::Status ProtobufClient::PushRows(const Buffer& ids, const Buffer& gradient) {
  return state_->Call(&Plain::Stub::PushRows, "", ids, gradient, {});
}

}  // namespace sluice::bench
