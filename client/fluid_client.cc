#include "sluice/fluid_client.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "core/endpoint.h"
#include "core/status.h"
#include "core/text.h"
#include "core/token.h"
#include "serde/fluid_names.h"
#include "sluice/serde.h"
#include "transport/grpc_settings.h"

namespace sluice {

struct FluidClient::State {
  // An unset buffer stands for a reply with no message, which Paddle's server can give.
  absl::StatusOr<grpc::ByteBuffer> Exchange(const char* method,
                                            const grpc::ByteBuffer& request) const {
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + options.timeout));
    context.set_wait_for_ready(true);
    if (const std::string& token = options.credentials.token; !token.empty()) {
      context.AddMetadata(kTokenHeader, kTokenScheme + token);
    }
    grpc::CompletionQueue queue;
    grpc::ByteBuffer reply;
    grpc::Status status;
    // As a stream, so that a missing message is no error.
    const auto call = grpc::GenericStub(channel).PrepareCall(
        &context, std::string(fluid::kServicePath) + method, &queue);
    const auto finished = [&] {
      void* tag = nullptr;
      bool ok = false;
      return queue.Next(&tag, &ok) && ok;
    };
    call->StartCall(&queue);
    if (finished()) {
      call->WriteLast(request, {}, &queue);
      finished();
      call->Read(&reply, &queue);
      finished();
    }
    call->Finish(&status, &queue);
    finished();
    if (status.ok()) return reply;
    return absl::Status(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  }

  absl::StatusOr<grpc::ByteBuffer> Call(const char* method, MessageHeader header,
                                        const Variable* value = nullptr,
                                        Stream stream = nullptr) const {
    header.trainer_id = options.trainer_id;
    ASSIGN_OR_RETURN(const grpc::ByteBuffer request,
                     value != nullptr ? Encode(header, *value, stream) : Encode(header));
    absl::StatusOr<grpc::ByteBuffer> reply = Exchange(method, request);
    RETURN_IF_ERROR(
        Annotate(reply.status(), method, " ", Quote(header.name), " on ", options.server));
    return reply;
  }

  absl::StatusOr<Variable> ValueIn(const absl::StatusOr<grpc::ByteBuffer>& reply,
                                   const std::string& name, Place place) const {
    RETURN_IF_ERROR(reply.status());
    ASSIGN_OR_RETURN(DecodedMessage message, Decode(*reply, place));
    if (!message.value) return NotFound(options.server, " has no variable ", Quote(name));
    return *std::move(message.value);
  }

  FluidClientOptions options;
  std::shared_ptr<grpc::Channel> channel;
};

absl::StatusOr<FluidClient> FluidClient::Create(FluidClientOptions options) {
  RETURN_IF_ERROR(ParseHostPort(options.server).status());
  if (options.credentials.token.empty()) {
    ASSIGN_OR_RETURN(options.credentials.token, TokenFromEnvironment());
  }
  RETURN_IF_ERROR(CheckToken(options.credentials.token));
  ASSIGN_OR_RETURN(const auto credentials, ClientCredentials(options.credentials));
  auto state = std::make_shared<State>();
  state->channel = NewGrpcConnection(options.server, credentials);
  state->options = std::move(options);
  return FluidClient(std::move(state));
}

absl::Status FluidClient::Send(const std::string& name, const Variable& value,
                               Stream stream) const {
  return state_->Call("SendVariable", {name}, &value, stream).status();
}

// Fluid 1.8 names the reply after the output name and 1.0 after the name, so both are set.
absl::StatusOr<Variable> FluidClient::Get(const std::string& name, Place place) const {
  return state_->ValueIn(state_->Call("GetVariable", {name, name}), name, place);
}

absl::StatusOr<Variable> FluidClient::GetNoBarrier(const std::string& name, Place place) const {
  const MessageHeader header{Cat(name, fluid::kWithoutBarrier), name};
  return state_->ValueIn(state_->Call("GetVariableNoBarrier", header), name, place);
}

absl::StatusOr<Variable> FluidClient::Prefetch(const std::string& table, const LoDTensor& ids,
                                               Place place) const {
  ASSIGN_OR_RETURN(const Variable column, ids.Reshape({ids.numel(), 1}));
  const MessageHeader header{"prefetch_ids", "prefetch_rows", table};
  return state_->ValueIn(state_->Call("PrefetchVariable", header, &column), table, place);
}

absl::Status FluidClient::BatchBarrier() const {
  return state_->Call("SendVariable", {fluid::kBatchBarrier}).status();
}

absl::Status FluidClient::FetchBarrier() const {
  return state_->Call("GetVariable", {fluid::kFetchBarrier}).status();
}

absl::Status FluidClient::Complete() const {
  return state_->Call("SendVariable", {fluid::kComplete}).status();
}

}  // namespace sluice
