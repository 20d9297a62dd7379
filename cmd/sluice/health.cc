#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <iostream>

#include "absl/time/clock.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/subcommand.h"
#include "core/endpoint.h"
#include "transport/grpc_settings.h"

namespace sluice {
namespace {

// The request is empty and the answer has one field, so neither needs the schema.
absl::Status CheckHealth(const std::shared_ptr<grpc::Channel>& channel, absl::Duration timeout) {
  constexpr std::string_view kServingReply = "\x08\x01";
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  grpc::CompletionQueue queue;
  const grpc::Slice nothing;
  const auto call = grpc::GenericStub(channel).PrepareUnaryCall(
      &context, "/grpc.health.v1.Health/Check", grpc::ByteBuffer(&nothing, 1), &queue);
  grpc::ByteBuffer reply;
  grpc::Status status;
  call->StartCall();
  call->Finish(&reply, &status, &reply);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  if (!status.ok()) return Unavailable(status.error_message());
  grpc::Slice bytes;
  const bool serving = reply.DumpToSingleSlice(&bytes).ok() &&
                       std::string(bytes.begin(), bytes.end()) == kServingReply;
  return serving
             ? absl::OkStatus()
             : Unavailable(
                   "it is stopping, or waits for its folder's lock or for a checkpoint to serve");
}

class HealthCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags.Add("SERVER", &server_, "HOST:PORT");
    flags.Add("--timeout", &timeout_, "How long to wait for the answer");
    AddTlsFlags(flags, &credentials_);
  }

  absl::Status Run(FlagSet&) override {
    RETURN_IF_ERROR(ParseHostPort(server_).status());
    ASSIGN_OR_RETURN(const auto credentials, ClientCredentials(credentials_));
    RETURN_IF_ERROR(Annotate(CheckHealth(NewGrpcConnection(server_, credentials), timeout_),
                             "server ", server_, " is not serving"));
    std::cout << server_ << " is serving\n";
    return absl::OkStatus();
  }

 private:
  std::string server_ = kDefaultListen;
  absl::Duration timeout_ = absl::Seconds(2);
  Credentials credentials_;
};

const Subcommand<HealthCommand> kHealth("health", "Exit 0 if a server is serving; needs no token");

}  // namespace
}  // namespace sluice
