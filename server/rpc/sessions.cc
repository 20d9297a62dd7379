#include "server/rpc/sessions.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "transport/channel/handshake.h"
#include "transport/channel/shared_segment.h"

namespace sluice {
namespace {

constexpr size_t kMaxUnfinishedUploads = 4096;
// Parsed. It is enough for a Hello that lists as many unfinished calls as a client may have.
constexpr uint64_t kMostHelloBytes = 4 * kMiB;
// gRPC or the kernel keeps buffers for a connection, the more the busier that has been.
constexpr uint64_t kBytesOfBulkReads = 256 * kKiB;
// The network threads that may be added while others wait for evicted memory.
constexpr int kMostStandInThreads = 8;

uint64_t ChannelsOfTrainers(const Engine& engine, int links_of_each) {
  constexpr int kUsualChannels = 4;
  return static_cast<uint64_t>(engine.options().trainers) * std::max(kUsualChannels, links_of_each);
}

// Nothing takes the segments of a trainer or a feed back when a write needs the room. So each of
// the two kinds gets none if all of theirs together could take more than a quarter of the memory.
bool OffersSharedMemory(const Engine& engine, const OpenLink& open) {
  const uint64_t bytes = open.lasting_channels * 2 * SharedSegment::kSlots * open.chunk_bytes;
  return engine.options().shared_memory && bytes <= engine.budget().limit() / 4;
}

// Takes a feed off the list when it closes.
class FeedOfLink final : public Link::Handler {
 public:
  FeedOfLink(LinkTable& links, const Caller& caller, std::shared_ptr<FeedHandler> feed,
             const std::shared_ptr<MemoryAccount>& account)
      : links_(links),
        caller_(caller),
        feed_(std::move(feed)),
        account_(account),
        protection_(account->NewEntry(/*protects=*/true)) {}

  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override {
    return feed_->OnFrame(frame);
  }
  void OnSendFailed(uint64_t, const absl::Status&) override {}
  void OnClosed(const absl::Status&) override {
    links_.Remove(caller_);
    account_->Close();
  }

 private:
  LinkTable& links_;
  const Caller caller_;
  const std::shared_ptr<FeedHandler> feed_;
  const std::shared_ptr<MemoryAccount> account_;
  const std::shared_ptr<MemoryAccount::Entry> protection_;
};

}  // namespace

void Sessions::Accept(const std::shared_ptr<ServerLane>& lane, Access access) {
  lane->Read([this, lane, access](bool ok) {
    const absl::Status status = ok ? OnHello(lane, access) : InvalidArgument("no Hello came");
    if (!status.ok()) lane->Finish(status);
  });
}

absl::Status Sessions::OnHello(const std::shared_ptr<ServerLane>& lane, Access access) {
  if (lane->received().Length() > kShortHeadBytes &&
      OutlineFrame(lane->received()).parsed_bytes > kMostHelloBytes) {
    return InvalidArgument("the first frame must be a Hello of at most ",
                           FormatBytes(kMostHelloBytes));
  }
  ASSIGN_OR_RETURN(const ParsedFrame parsed, ParseFrame(lane->received()));
  lane->received().Clear();
  if (!parsed.frame.has_hello()) return InvalidArgument("the first frame must be a Hello");
  const v1::Hello& hello = parsed.frame.hello();
  if (hello.chunk_bytes() < kMinChunkBytes || hello.chunk_bytes() > kMaxChunkBytes) {
    return InvalidArgument("chunks must have ", kMinChunkBytes, " to ", kMaxChunkBytes,
                           " bytes, not ", hello.chunk_bytes());
  }
  if (hello.rank() < 0) return InvalidArgument("rank ", hello.rank(), " is negative");
  const Caller caller = {
      .client = SessionId(hello.client(), access),
      .epoch = hello.epoch(),
      .rank = hello.has_rank() ? hello.rank() : -1,
      .read_only = access == Access::kRead,
      .server_index = static_cast<uint16_t>(hello.server_index()),
      .server_count = static_cast<uint16_t>(hello.server_count()),
      .patience = hello.patience_ms() != 0
                      ? absl::Milliseconds(std::min<uint64_t>(hello.patience_ms(), INT64_MAX))
                      : absl::InfiniteDuration()};
  if (hello.bulk()) return AddChannel(lane, caller, hello);
  if (cluster_ == nullptr && hello.purpose_case() != v1::Hello::PURPOSE_NOT_SET)
    return Unavailable("it was started without --cluster");
  return hello.has_feed() ? StartFeed(lane, caller, hello) : StartLink(lane, caller, hello);
}

absl::StatusOr<std::shared_ptr<Engine>> Sessions::FindEngine(Caller& caller,
                                                             const v1::Hello& hello) {
  if (cluster_ != nullptr) {
    if (const Version client = Version::Of(hello); !client.Has(kClusters)) {
      return Unimplemented("this server is in a cluster, whose map a client of ", client.Name(),
                           " cannot follow; upgrade the client to ", shared_.version.Name());
    }
    if (hello.partition()) return cluster_->FindPrimary(caller);
    caller.rank = -1;
  }
  return std::shared_ptr<Engine>(std::shared_ptr<Engine>(), &engine_);
}

std::shared_ptr<MemoryAccount> Sessions::NewAccount(ServerLane& lane) {
  std::shared_ptr<MemoryAccount> account = evictor_->NewAccount();
  account->AddBreaker(lane.Breaker(), kBytesOfConnection + kBytesOfLane);
  return account;
}

absl::Status Sessions::StartLink(const std::shared_ptr<ServerLane>& lane, Caller caller,
                                 const v1::Hello& hello) {
  ASSIGN_OR_RETURN(const std::shared_ptr<Engine> engine, FindEngine(caller, hello));
  ASSIGN_OR_RETURN(v1::Welcome welcome, engine->clients().Connect(caller, hello));
  ClusterService* lobby_of = hello.partition() ? nullptr : cluster_;
  if (lobby_of != nullptr) lobby_of->Greet(caller, hello, welcome);
  const uint64_t greeted_epoch = welcome.cluster().epoch();
  const std::shared_ptr<MemoryAccount> account = NewAccount(*lane);
  auto handler =
      std::make_shared<ClientLink>(shared_, engine, lobby_of, lane->loop(), caller, hello, account);
  auto link = std::make_shared<Link>(
      Link::Options{
          .chunk_bytes = hello.chunk_bytes(),
          .max_unfinished = kMaxUnfinishedUploads,
          .parse =
              [handler](const grpc::ByteBuffer& bytes) { return handler->memory().Parse(bytes); },
          .on_backlog = [account](int64_t change) { account->Adjust(change); },
          .fits_chunks = hello.fits_chunks()},
      handler);
  handler->set_link(link);
  const int links_of_each = cluster_ != nullptr ? caller.server_count : 1;
  Open(lane,
       {caller, hello.chunk_bytes(), link, lane->peer(), account, engine.get(),
        caller.rank >= 0 ? ChannelsOfTrainers(*engine, links_of_each) : 0, hello.watches()},
       std::move(welcome));
  if (engine->draining()) link->Close(absl::OkStatus());
  if (!hello.watches()) return absl::OkStatus();
  // A map that came before the link was listed has not been sent to it.
  v1::Welcome newest;
  cluster_->Greet(caller, hello, newest);
  v1::Frame frame;
  *frame.mutable_cluster() = std::move(*newest.mutable_cluster());
  if (frame.cluster().epoch() != greeted_epoch) link->Send(std::move(frame));
  return absl::OkStatus();
}

absl::Status Sessions::StartFeed(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                                 const v1::Hello& hello) {
  if (caller.read_only) return PermissionDenied("this token may only read");
  if (engine_.draining()) return Unavailable("the server is stopping");
  v1::Welcome welcome;
  ASSIGN_OR_RETURN(const std::shared_ptr<FeedHandler> feed,
                   cluster_->AcceptFeed(hello.feed(), welcome));
  const std::shared_ptr<MemoryAccount> account = NewAccount(*lane);
  auto link = std::make_shared<Link>(
      Link::Options{.chunk_bytes = hello.chunk_bytes(),
                    .on_backlog = [account](int64_t change) { account->Adjust(change); }},
      std::make_shared<FeedOfLink>(links(), caller, feed, account));
  const uint64_t channels = static_cast<uint64_t>(cluster_->partitions()) * kMostChannelsOfFeed;
  Open(lane, {caller, hello.chunk_bytes(), link, lane->peer(), account, nullptr, channels},
       std::move(welcome), [&] { feed->set_link(link); });
  if (engine_.draining()) link->Close(absl::OkStatus());
  return absl::OkStatus();
}

void Sessions::Open(const std::shared_ptr<ServerLane>& lane, const OpenLink& link,
                    v1::Welcome welcome, const std::function<void()>& after_welcome) {
  shared_.version.WriteTo(welcome);
  // The Welcome leaves only once the link is listed, so the client's bulk lanes always find it.
  v1::Frame frame;
  *frame.mutable_welcome() = std::move(welcome);
  link.link->Enqueue(frame).IgnoreError();
  if (after_welcome) after_welcome();
  links().Add(link);
  link.link->Start(lane);
}

absl::Status Sessions::AddChannel(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                                  const v1::Hello& hello) {
  const OpenLink open = links().Find(caller.client);
  if (open.link == nullptr || open.caller.epoch != caller.epoch ||
      open.caller.read_only != caller.read_only) {
    return Unavailable("there is no such link to join");
  }
  // A link works without channels, so they take only room that is free.
  const MemoryBudget::Spending spending({.yields = true});
  const std::shared_ptr<MemoryAccount::Entry> entry = open.account->NewEntry();
  RETURN_IF_ERROR(entry->Charge(kBytesOfBulkReads, caller.read_only ? 0 : kOverdraftOfLanes));
  if (!open.account->AddBreaker(lane->Breaker(), kBytesOfConnection + kBytesOfLane)) {
    return Unavailable("the link takes no more lanes");
  }
  const size_t shared_bytes =
      OfferChannel(lane, hello,
                   {.chunk_bytes = open.chunk_bytes,
                    .shared_memory = OffersSharedMemory(engine_, open),
                    .door = shared_.door,
                    .timer = &engine_.timer(),
                    .patience = patience_with_sockets_,
                    .memory = entry},
                   engine_.budget(),
                   [link = open.link](const absl::StatusOr<std::shared_ptr<Channel>>& channel) {
                     if (channel.ok()) link->AddChannel(*channel);
                   });
  entry->Pin(shared_bytes);
  return absl::OkStatus();
}

void Sessions::WatchHeartbeats(EventLoop& loop) {
  evictor_->set_on_wait([&loop, threads = ThreadsOfEachKind(engine_.options())](int waiting) {
    if (waiting >= threads) loop.Grow(std::min(waiting + 1, threads + kMostStandInThreads));
    loop.UseAllThreads();
  });
  CheckHeartbeats(loop, Clock::now());
}

void Sessions::CheckHeartbeats(EventLoop& loop, Deadline due) {
  const absl::Duration timeout = engine_.options().heartbeat_timeout;
  const absl::Duration period = std::min(timeout / 4, absl::Milliseconds(250));
  // A late check means that this process was stopped, and then its clients only seem silent.
  if (Since(due) < period) {
    for (const std::shared_ptr<Link>& link : links().Select()) {
      if (link->silence() > timeout) link->Close(absl::OkStatus());
    }
  }
  loop.UseAllThreadsIfBusy();
  const Deadline next = After(period);
  engine_.timer().Schedule(next, [this, &loop, next] { CheckHeartbeats(loop, next); });
}

void Sessions::Drain(Deadline deadline) {
  links().Drain(deadline);
  evictor_->set_on_wait(nullptr);
}

}  // namespace sluice
