// What a server reads: frames and chunks into a link and on into the engine, Fluid's messages, the
// config file and requests for metrics. Every Fluid call must get one answer, and all memory must
// come back.
#include <array>
#include <fstream>
#include <optional>
#include <utility>

#include "core/control_characters.h"
#include "core/text.h"
#include "fuzz/harness.h"
#include "fuzz/scripted_lane.h"
#include "fuzz/wire_script.h"
#include "serde/files/tensor_file.h"
#include "server/config/config.h"
#include "server/fluid/service.h"
#include "server/rpc/metrics_server.h"
#include "sluice/serde.h"
#include "transport/channel/grpc_channel.h"
#include "transport/link.h"
#include "transport/messages/values.h"

namespace sluice::fuzz {
namespace {

// Errors end up in logs, and protobuf refuses a reply whose text is not UTF-8.
void RequireOneLineOfText(const absl::Status& status) {
  const std::string text(status.message());
  Require(IsUtf8(text) && !HasControlCharacter(text), text);
}

// Passes a link's requests to the engine, in the two steps that the server takes.
class ScriptedSession final : public Link::Handler {
 public:
  ScriptedSession(Engine& engine, const Caller& caller) : engine_(engine), caller_(caller) {}

  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override {
    engine_.clients().Forget(caller_,
                             {frame.forget().data(), static_cast<size_t>(frame.forget_size())});
    if (frame.heartbeat()) engine_.clients().Heard(caller_);
    if (frame.goodbye()) engine_.clients().Disconnect(caller_, true);
    if (!frame.has_request()) return nullptr;
    const auto encode = [](Reply reply) {
      RequireOneLineOfText(reply.status);
      EncodeValues(reply.values, *reply.response.mutable_values());
    };
    if (!engine_.Announce(caller_, frame.request(), encode)) return nullptr;
    const auto deliver = [&engine = engine_, caller = caller_,
                          request = frame.request()](absl::StatusOr<std::vector<Buffer>> blobs) {
      engine.Deliver(
          caller, request,
          blobs.ok() ? DecodeValues(request.values(), *std::move(blobs)) : blobs.status());
    };
    const auto blobs = AllocateBlobs(frame.request().values(), [this](int, size_t size, bool) {
      return engine_.budget().Allocate(size);
    });
    if (blobs.ok()) return std::make_shared<ReceiveBuffer>(*blobs, deliver);
    deliver(blobs);
    return nullptr;
  }

  void OnSendFailed(uint64_t, const absl::Status&) override {}
  void OnClosed(const absl::Status&) override { engine_.clients().Disconnect(caller_, false); }

 private:
  Engine& engine_;
  const Caller caller_;
};

void CheckCodec(const grpc::ByteBuffer& message) {
  const absl::StatusOr<DecodedMessage> first = Decode(message);
  if (!first.ok() || !first->value) return;
  const DecodedMessage second = Must(Decode(Must(Encode(first->header, *first->value))));
  Require(second.header == first->header, "a header survives encoding");
  Require(!second.value || Identical(*second.value, *first->value), "a value survives encoding");
}

void CheckScrape(std::string_view request) {
  const std::optional<std::string> response = AnswerHttp(request, [] { return "page"; });
  Require(!response || response->starts_with("HTTP/1.1 "), "a scrape is answered in HTTP");
}

class ScriptedServer {
 public:
  explicit ScriptedServer(int set_up)
      : engine_({.trainers = (set_up + 3) / 4,
                 .mode = static_cast<Mode>(set_up == 0 ? 0 : (set_up - 1) % 4),
                 .staleness = 1,
                 .threads = 1,
                 .max_memory_bytes = 4 * kMiB}),
        fluid_(engine_) {}

  ~ScriptedServer() {
    fluid_.Drain();
    engine_.Drain();
    engine_.StopThreads();
    for (const Peer& peer : peers_) {
      if (peer.link != nullptr) peer.link->Close(absl::OkStatus());
    }
    Require(unanswered_ == 0, "each of Fluid's calls is answered once");
  }

  const MemoryBudget& budget() const { return engine_.budget(); }

  void Play(std::string_view event) {
    const int kind = TakeByte(event) % kEventKinds;
    const int who = TakeByte(event);
    const bool first = !std::exchange(begun_, true);
    if (kind == kFrame) return SendFrame(who % kScriptClients, who / kScriptClients % 2, event);
    if (kind == kFluidCall) return CallFluid(who % kScriptClients, who / kScriptClients, event);
    if (kind == kScrape) return CheckScrape(event);
    if (first) Configure(event);
  }

 private:
  struct Peer {
    uint64_t epoch = 0;
    std::shared_ptr<Link> link;
    std::array<std::shared_ptr<ScriptedLane>, 2> lanes;
  };

  static Caller CallerOf(int client) {
    return {.client = client + 1U, .rank = client < 2 ? client : -1, .read_only = client == 3};
  }

  void Connect(int client, const v1::Hello& hello) {
    Peer& peer = peers_[client];
    Caller caller = CallerOf(client);
    caller.client += hello.client() % 2 * kScriptClients;
    caller.epoch = ++peer.epoch;
    caller.server_index = static_cast<uint16_t>(hello.server_index());
    caller.server_count = static_cast<uint16_t>(hello.server_count());
    if (peer.link != nullptr) std::exchange(peer.link, nullptr)->Close(absl::OkStatus());
    if (!engine_.clients().Connect(caller, hello).ok()) return;
    peer.link =
        std::make_shared<Link>(Link::Options{.chunk_bytes = kScriptChunkBytes, .max_unfinished = 4},
                               std::make_shared<ScriptedSession>(engine_, caller));
    for (auto& lane : peer.lanes) lane = std::make_shared<ScriptedLane>();
    peer.link->Start(peer.lanes[0]);
    peer.link->AddChannel(std::make_shared<GrpcChannel>(peer.lanes[1], kScriptChunkBytes));
  }

  void SendFrame(int client, int lane, std::string_view bytes) {
    const absl::StatusOr<ParsedFrame> parsed = ParseFrame(InSlices(bytes));
    if (parsed.ok() && parsed->frame.has_hello()) return Connect(client, parsed->frame.hello());
    if (peers_[client].link == nullptr) Connect(client, {});
    if (peers_[client].link != nullptr) peers_[client].lanes[lane]->Feed(bytes);
  }

  void CallFluid(int client, int method, std::string_view bytes) {
    static const std::vector<std::string> kMethods = FluidService::Methods();
    const grpc::ByteBuffer message = InSlices(bytes);
    CheckCodec(message);
    ++unanswered_;
    fluid_.Handle(kMethods[method % kMethods.size()], message,
                  {.read_only = CallerOf(client).read_only}, After(absl::Hours(1)),
                  [this](const absl::StatusOr<grpc::ByteBuffer>& reply) {
                    RequireOneLineOfText(reply.status());
                    --unanswered_;
                  });
  }

  // A config counts only as the first event. It cannot spell a path, so it reads no other folder.
  void Configure(std::string_view text) {
    if (text.find_first_of("/\\") != text.npos) return;
    static const absl::Status kWritten =
        WriteTensorFile(Cat(ScratchFolder(), "/", kConfigTensorFile), {SampleVariables()[0]});
    RequireOk(kWritten);
    const std::string path = ScratchFolder() + "/config.toml";
    std::ofstream(path, std::ios::binary) << text;
    InstallServerConfig(path, engine_, /*with_imports=*/true).IgnoreError();
  }

  Engine engine_;
  FluidService fluid_;
  std::array<Peer, kScriptClients> peers_;
  std::atomic<int> unanswered_ = 0;
  bool begun_ = false;
};

}  // namespace

void TestOne(std::string_view input) {
  std::optional<ScriptedServer> server(TakeByte(input) % kServerSetUps);
  const MemoryBudget budget = server->budget();
  while (!input.empty()) server->Play(TakeUntil(input, kEventEnd));
  server.reset();
  Require(budget.used() == 0, "all memory is refunded");
}

}  // namespace sluice::fuzz
