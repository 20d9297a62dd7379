#include "transport/channel/handshake.h"

#include <utility>

#include "core/host.h"
#include "core/status.h"
#include "transport/channel/grpc_channel.h"
#include "transport/channel/shared_memory_channel.h"
#include "transport/channel/tcp_channel.h"

namespace sluice {
namespace {

// A callback must be copyable, and a segment has one owner.
using SegmentSlot = std::shared_ptr<std::unique_ptr<SharedSegment>>;

std::shared_ptr<SocketChannel> ChannelOnSocket(std::shared_ptr<Socket> socket,
                                               std::unique_ptr<SharedSegment> segment,
                                               size_t chunk_bytes) {
  if (segment == nullptr) return std::make_shared<TcpChannel>(std::move(socket), chunk_bytes);
  return std::make_shared<SharedMemorySocketChannel>(std::move(socket), std::move(segment));
}

std::shared_ptr<Channel> ChannelOnLane(std::shared_ptr<Lane> lane,
                                       std::unique_ptr<SharedSegment> segment, size_t chunk_bytes) {
  if (segment == nullptr) return std::make_shared<GrpcChannel>(std::move(lane), chunk_bytes);
  return std::make_shared<SharedMemoryChannel>(std::move(lane), std::move(segment));
}

// `ticket` may be null.
absl::StatusOr<std::shared_ptr<Channel>> ChannelOfAnswer(const std::shared_ptr<ServerLane>& lane,
                                                         const ChannelOptions& options,
                                                         std::unique_ptr<SharedSegment> segment,
                                                         SocketDoor::Ticket* ticket) {
  ASSIGN_OR_RETURN(const ParsedFrame answer, ParseFrame(lane->received(), kShortHeadBytes));
  if (!answer.frame.has_mapped()) return InvalidArgument("the client did not answer the offer");
  if (!answer.frame.mapped()) segment = nullptr;
  if (!answer.frame.admitted()) {
    lane->Keep(options.memory);
    return ChannelOnLane(lane, std::move(segment), options.chunk_bytes);
  }
  std::shared_ptr<Socket> socket = ticket != nullptr ? ticket->Redeem() : nullptr;
  if (socket == nullptr) return InvalidArgument("the client has not presented its ticket");
  lane->Finish(absl::OkStatus());
  const auto channel = ChannelOnSocket(std::move(socket), std::move(segment), options.chunk_bytes);
  channel->Keep(options.memory);
  channel->WatchPeer(*options.timer, options.patience);
  return channel;
}

}  // namespace

void RequestChannel(const ChannelOptions& options, v1::Hello& hello) {
  hello.set_bulk(true);
  hello.set_socket(options.sockets != nullptr);
  if (options.shared_memory) hello.set_host(HostId());
}

size_t OfferChannel(const std::shared_ptr<ServerLane>& lane, const v1::Hello& hello,
                    const ChannelOptions& options, const MemoryBudget& budget, OnChannel done) {
  v1::Frame frame;
  v1::Welcome& welcome = *frame.mutable_welcome();
  const auto segment = std::make_shared<SegmentSlot::element_type>();
  if (options.shared_memory && hello.host() == HostId())
    *segment = SharedSegment::Create(options.chunk_bytes, budget).value_or(nullptr);
  if (*segment != nullptr) *welcome.mutable_segment() = (*segment)->offer();
  const size_t charged = *segment != nullptr ? (*segment)->size() : 0;
  std::shared_ptr<SocketDoor::Ticket> ticket;
  if (options.door != nullptr && hello.socket()) {
    ticket = std::make_shared<SocketDoor::Ticket>(*options.door);
    welcome.set_ticket(ticket->secret());
  }
  auto on_answer = [lane, options, segment, ticket, done = std::move(done)](bool ok) {
    const auto channel = ok ? ChannelOfAnswer(lane, options, std::move(*segment), ticket.get())
                            : Unavailable("the connection broke");
    if (!channel.ok()) lane->Cancel();
    done(channel);
  };
  lane->Write(EncodeFrame(frame), false, [lane, on_answer = std::move(on_answer)](bool ok) {
    ok ? lane->Read(on_answer) : on_answer(false);
  });
  return charged;
}

void AcceptChannel(const std::shared_ptr<ClientLane>& lane, const v1::Welcome& welcome,
                   const ChannelOptions& options, OnChannel done) {
  const auto segment = std::make_shared<SegmentSlot::element_type>();
  if (welcome.has_segment())
    *segment = SharedSegment::Open(welcome.segment(), options.chunk_bytes).value_or(nullptr);
  auto answer = [lane, segment, chunk_bytes = options.chunk_bytes,
                 done = std::move(done)](const std::shared_ptr<Socket>& socket) {
    v1::Frame frame;
    frame.set_mapped(*segment != nullptr);
    frame.set_admitted(socket != nullptr);
    const std::shared_ptr<Channel> channel =
        socket != nullptr ? ChannelOnSocket(socket, std::move(*segment), chunk_bytes)
                          : ChannelOnLane(lane, std::move(*segment), chunk_bytes);
    lane->Write(EncodeFrame(frame), false, [=, replaced = socket != nullptr](bool ok) {
      // Dropping the lane before the server has ended it could lose the answer.
      if (ok && replaced) lane->Finish([](const absl::Status&) {});
      ok ? done(channel) : done(Unavailable("the connection broke"));
    });
  };
  if (options.sockets == nullptr || welcome.ticket().empty()) return answer(nullptr);
  PresentTicket(*options.sockets, *options.timer, lane->peer(), welcome.ticket(), answer);
}

}  // namespace sluice
