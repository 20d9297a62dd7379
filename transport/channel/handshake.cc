#include "transport/channel/handshake.h"

#include <utility>

#include "core/host.h"
#include "core/status.h"
#include "transport/channel/grpc_channel.h"
#include "transport/channel/shared_memory_channel.h"

namespace sluice {

void RequestChannel(const ChannelOptions& options, v1::Hello& hello) {
  hello.set_bulk(true);
  if (options.shared_memory) hello.set_host(HostId());
}

size_t OfferChannel(const std::shared_ptr<Lane>& lane, const v1::Hello& hello,
                    const ChannelOptions& options, const MemoryBudget& budget, OnChannel done) {
  v1::Frame frame;
  v1::Welcome& welcome = *frame.mutable_welcome();
  std::shared_ptr<Channel> offered;
  size_t charged = 0;
  if (options.shared_memory && hello.host() == HostId()) {
    if (auto segment = SharedSegment::Create(options.chunk_bytes, budget); segment.ok()) {
      *welcome.mutable_segment() = (*segment)->offer();
      charged = (*segment)->size();
      offered = std::make_shared<SharedMemoryChannel>(lane, *std::move(segment));
    }
  }
  auto on_answer = [lane, options, offered, done = std::move(done)](bool ok) {
    const absl::StatusOr<ParsedFrame> answer =
        ok ? ParseFrame(lane->received(), kShortHeadBytes) : Unavailable("the connection broke");
    if (!answer.ok() || !answer->frame.has_mapped()) {
      lane->Cancel();
      return done(answer.ok() ? InvalidArgument("the client did not answer the offer")
                              : answer.status());
    }
    if (offered != nullptr && answer->frame.mapped()) return done(offered);
    done(std::make_shared<GrpcChannel>(lane, options.chunk_bytes));
  };
  lane->Write(EncodeFrame(frame), false, [lane, on_answer = std::move(on_answer)](bool ok) {
    ok ? lane->Read(on_answer) : on_answer(false);
  });
  return charged;
}

void AcceptChannel(const std::shared_ptr<Lane>& lane, const v1::Welcome& welcome,
                   const ChannelOptions& options, OnChannel done) {
  std::shared_ptr<Channel> channel;
  if (welcome.has_segment()) {
    if (auto segment = SharedSegment::Open(welcome.segment(), options.chunk_bytes); segment.ok()) {
      channel = std::make_shared<SharedMemoryChannel>(lane, *std::move(segment));
    }
  }
  v1::Frame answer;
  answer.set_mapped(channel != nullptr);
  if (channel == nullptr) channel = std::make_shared<GrpcChannel>(lane, options.chunk_bytes);
  lane->Write(EncodeFrame(answer), false, [channel, done = std::move(done)](bool ok) {
    ok ? done(channel) : done(Unavailable("the connection broke"));
  });
}

}  // namespace sluice
