#include "transport/dialer.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include "core/status.h"
#include "core/thread/thread_pool.h"
#include "core/token.h"
#include "transport/channel/socket_channel.h"
#include "transport/frame.h"
#include "transport/grpc_settings.h"
#include "transport/lane.h"

namespace sluice {
namespace {

class GrpcClientLane final : public ClientLane {
 public:
  GrpcClientLane(EventLoop& loop, grpc::CompletionQueue& queue,
                 const std::shared_ptr<grpc::Channel>& connection, const std::string& token)
      : ClientLane(loop) {
    if (!token.empty()) context_.AddMetadata(kTokenHeader, kTokenScheme + token);
    stream_ = grpc::GenericStub(connection).PrepareCall(&context_, kSessionMethod, &queue);
  }

  void Start(Callback done) override { stream_->StartCall(Hold(std::move(done))); }

  void Read(Callback done) override { stream_->Read(&received(), Hold(std::move(done))); }

  void Write(grpc::ByteBuffer&& frame, bool more, Callback done) override {
    stream_->Write(frame, more ? grpc::WriteOptions().set_buffer_hint() : grpc::WriteOptions(),
                   Hold(std::move(done)));
  }

  void Cancel() override { context_.TryCancel(); }
  std::string peer() const override { return AddressOfGrpcPeer(context_.peer()); }

  void Finish(std::function<void(const absl::Status&)> done) override {
    stream_->Finish(&status_, Hold([this, done = std::move(done)](bool) {
      done({static_cast<absl::StatusCode>(status_.error_code()), status_.error_message()});
    }));
  }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  grpc::Status status_;
};

// One lane's way from Start to the server's Welcome. Its callbacks keep it alive.
class DialAttempt : public std::enable_shared_from_this<DialAttempt> {
 public:
  DialAttempt(std::shared_ptr<ClientLane> lane, v1::Hello hello, Dialer::Done done)
      : lane_(std::move(lane)), done_(std::move(done)) {
    *hello_.mutable_hello() = std::move(hello);
  }

  void Start() { lane_->Start(Then(&DialAttempt::SendHello)); }

 private:
  Lane::Callback Then(void (DialAttempt::*next)()) {
    return [self = shared_from_this(), next](bool ok) { ok ? (*self.*next)() : self->Fail(); };
  }

  void SendHello() { lane_->Write(EncodeFrame(hello_), false, Then(&DialAttempt::ReadWelcome)); }

  void ReadWelcome() { lane_->Read(Then(&DialAttempt::CheckWelcome)); }

  void CheckWelcome() {
    const absl::StatusOr<ParsedFrame> parsed = ParseFrame(lane_->received());
    if (parsed.ok() && parsed->frame.has_welcome()) return done_(lane_, parsed->frame.welcome());
    lane_->Cancel();
    done_(lane_, Unimplemented("it does not answer as a Sluice server"));
  }

  void Fail() {
    lane_->Finish([this, self = shared_from_this()](const absl::Status& why) {
      if (why.ok()) return done_(lane_, Unavailable("it hung up"));
      done_(lane_, absl::IsUnimplemented(why)
                       ? Unimplemented("it is a gRPC server, but not Sluice's")
                       : why);
    });
  }

  const std::shared_ptr<ClientLane> lane_;
  const Dialer::Done done_;
  v1::Frame hello_;
};

}  // namespace

Dialer::Dialer(std::unique_ptr<EventQueue> queue, NewLane new_lane)
    : new_lane_(std::move(new_lane)), queue_(std::move(queue)), loop_(*queue_) {
  loop_.Grow(1);
}

std::shared_ptr<Lane> Dialer::Dial(const std::string& address, v1::Hello hello, Done done) {
  std::shared_ptr<ClientLane> lane =
      new_lane_(loop_, address, hello.watches() ? "" : peers_->Find(address));
  if (hello.watches()) {
    done = [peers = peers_, address, then = std::move(done)](
               const std::shared_ptr<ClientLane>& opened, absl::StatusOr<v1::Welcome> welcome) {
      if (welcome.ok()) peers->Note(address, opened->peer(), opened);
      then(opened, std::move(welcome));
    };
  }
  std::make_shared<DialAttempt>(lane, std::move(hello), std::move(done))->Start();
  return lane;
}

void Dialer::AddThreadsFor(const Channel& channel) {
  const int most = std::min(CoreCount(), 16);
  if (dynamic_cast<const SocketChannel*>(&channel) != nullptr) {
    // A streamed step sends and receives at once.
    sockets_.Grow(std::min(2 * ++socket_channels_, std::max(most, 2)));
  } else {
    loop_.Grow(std::min(++lane_channels_, most));
  }
}

absl::StatusOr<std::unique_ptr<Dialer>> NewGrpcDialer(const Credentials& credentials) {
  std::string token = credentials.token;
  if (token.empty()) {
    ASSIGN_OR_RETURN(token, TokenFromEnvironment());
  }
  RETURN_IF_ERROR(CheckToken(token));
  ASSIGN_OR_RETURN(const auto security, ClientCredentials(credentials));
  auto queue = std::make_unique<grpc::CompletionQueue>();
  auto new_lane = [events = queue.get(), credentials, security, token](
                      EventLoop& loop, const std::string& address, const std::string& peer) {
    // The files are read again, since a certificate may have been rotated.
    const auto newest = ClientCredentials(credentials).value_or(security);
    return std::make_shared<GrpcClientLane>(loop, *events, NewGrpcConnection(address, newest, peer),
                                            token);
  };
  return std::make_unique<Dialer>(std::make_unique<GrpcEventQueue>(std::move(queue)),
                                  std::move(new_lane));
}

}  // namespace sluice
