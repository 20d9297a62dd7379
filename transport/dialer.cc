#include "transport/dialer.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "core/status.h"
#include "core/thread/thread_pool.h"
#include "core/token.h"
#include "transport/event_loop.h"
#include "transport/frame.h"
#include "transport/grpc_settings.h"
#include "transport/lane.h"

namespace sluice {
namespace {

class ClientLane final : public Lane {
 public:
  ClientLane(EventLoop& loop, const std::shared_ptr<grpc::Channel>& channel,
             const std::string& token)
      : Lane(loop) {
    if (!token.empty()) context_.AddMetadata(kTokenHeader, kTokenScheme + token);
    stream_ = grpc::GenericStub(channel).PrepareCall(&context_, kSessionMethod, &loop.queue());
  }

  void Read(Callback done) override { stream_->Read(&received(), Hold(std::move(done))); }

  void Write(const grpc::ByteBuffer& frame, bool more, Callback done) override {
    stream_->Write(frame, more ? grpc::WriteOptions().set_buffer_hint() : grpc::WriteOptions(),
                   Hold(std::move(done)));
  }

  void Cancel() override { context_.TryCancel(); }

  void Greet(const grpc::ByteBuffer& hello, Dialer::Done done) {
    done_ = std::move(done);
    stream_->StartCall(Hold([this, hello](bool started) {
      if (!started) return Explain();
      Write(hello, false, [this](bool written) {
        if (!written) return Explain();
        Read([this](bool read) { read ? OnWelcome() : Explain(); });
      });
    }));
  }

 private:
  void OnWelcome() {
    const absl::StatusOr<ParsedFrame> parsed = ParseFrame(received());
    if (parsed.ok() && parsed->frame.has_welcome()) return Report(parsed->frame.welcome());
    Cancel();
    Report(Unimplemented("it does not answer as a Sluice server"));
  }

  void Explain() {
    stream_->Finish(&status_, Hold([this](bool) {
      if (status_.ok()) return Report(Unavailable("it hung up"));
      if (status_.error_code() == grpc::UNIMPLEMENTED) {
        return Report(Unimplemented("it is a gRPC server, but not Sluice's"));
      }
      Report(absl::Status(static_cast<absl::StatusCode>(status_.error_code()),
                          status_.error_message()));
    }));
  }

  void Report(absl::StatusOr<v1::Welcome> welcome) {
    std::exchange(done_, nullptr)(shared_from_this(), std::move(welcome));
  }

  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::Status status_;
  Dialer::Done done_;
};

}  // namespace

Dialer::Dialer()
    : queue_(std::make_unique<grpc::CompletionQueue>()),
      loop_(std::make_unique<EventLoop>(*queue_)) {
  loop_->Grow(1);
}

Dialer::~Dialer() = default;

absl::StatusOr<std::unique_ptr<Dialer>> Dialer::Create(const Credentials& credentials) {
  std::unique_ptr<Dialer> dialer(new Dialer());
  dialer->token_ = credentials.token;
  if (dialer->token_.empty()) {
    ASSIGN_OR_RETURN(dialer->token_, TokenFromEnvironment());
  }
  RETURN_IF_ERROR(CheckToken(dialer->token_));
  ASSIGN_OR_RETURN(dialer->credentials_, ClientCredentials(credentials));
  return dialer;
}

std::shared_ptr<Lane> Dialer::Dial(const std::string& address, v1::Hello hello, Done done) {
  auto lane = std::make_shared<ClientLane>(*loop_, NewChannel(address, credentials_), token_);
  v1::Frame frame;
  *frame.mutable_hello() = std::move(hello);
  lane->Greet(EncodeFrame(frame), std::move(done));
  return lane;
}

void Dialer::AddThread() { loop_->Grow(std::min({++bulk_lanes_, CoreCount(), 16})); }

}  // namespace sluice
