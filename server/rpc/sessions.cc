#include "server/rpc/sessions.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "server/rpc/link_memory.h"
#include "server/rpc/streamed_call.h"
#include "transport/channel/handshake.h"
#include "transport/channel/shared_segment.h"
#include "transport/event_loop.h"
#include "transport/messages/operations.h"
#include "transport/messages/values.h"

namespace sluice {

// What it takes to count and trace a request when its answer leaves.
struct RequestArrival {
  Caller caller;
  uint64_t call;
  int kind;
  Clock::time_point began;
  // If set, it hears of the call unless the answer is large.
  SocketThreads* if_small = nullptr;
};

namespace {

constexpr size_t kMaxUnfinishedUploads = 4096;
// Parsed. It is enough for a Hello that lists as many unfinished calls as a client may have.
constexpr uint64_t kMostHelloBytes = 4 * kMiB;
// gRPC or the kernel keeps buffers for a connection, the more the busier that has been.
constexpr uint64_t kBytesOfBulkReads = 256 * kKiB;
// The network threads that may be added while others wait for evicted memory.
constexpr int kMostStandInThreads = 8;

// Nothing takes a trainer's segments back when a step needs the room. So trainers get none if all
// of theirs together could take more than a quarter of the memory.
bool OffersSharedMemory(const Engine& engine, uint64_t trainers, int links, uint64_t chunk_bytes) {
  constexpr int kUsualChannels = 4;
  const uint64_t bytes =
      trainers * std::max(kUsualChannels, links) * 2 * SharedSegment::kSlots * chunk_bytes;
  return engine.options().shared_memory && bytes <= engine.budget().limit() / 4;
}

void CountUpload(Telemetry& telemetry, const RequestArrival& arrival, uint64_t bytes) {
  if (bytes == 0) return;
  telemetry.requests(arrival.kind).received_bytes += bytes;
  if (!telemetry.trace().leased()) return;
  telemetry.trace().AddSince(arrival.began, "receive", Telemetry::TrackOf(arrival.caller),
                             FormatBytes(bytes));
}

void CountAnswer(Telemetry& telemetry, const RequestArrival& arrival, const absl::Status& status,
                 uint64_t bytes) {
  telemetry.requests(arrival.kind).Count(arrival.began, status.ok(), bytes);
  if (!telemetry.trace().leased() || arrival.kind == v1::Request::kTrace) return;
  telemetry.trace().AddSince(arrival.began, Telemetry::KindName(arrival.kind),
                             Telemetry::TrackOf(arrival.caller), std::string(status.message()));
}

void SendReply(Link& link, MemoryAccount& account, Telemetry& telemetry,
               const RequestArrival& arrival, Reply&& reply, uint64_t sent_early) {
  v1::Frame frame;
  v1::Response& response = *frame.mutable_response() = std::move(reply.response);
  response.set_call(arrival.call);
  response.set_code(static_cast<int>(reply.status.code()));
  response.set_error(std::string(reply.status.message()));
  std::vector<Buffer> blobs = EncodeValues(reply.values, *response.mutable_values());
  const uint64_t bytes = TotalBytes(blobs);
  LinkMemory::Lend(account, blobs);
  const absl::StatusOr<uint64_t> message = link.Enqueue(frame, std::move(blobs));
  if (!message.ok())
    return SendReply(link, account, telemetry, arrival, {message.status()}, sent_early);
  if (*message == 0 && arrival.if_small != nullptr) arrival.if_small->NoteSmallCall();
  reply.values.clear();
  CountAnswer(telemetry, arrival, reply.status, bytes + sent_early);
  link.Flush();
}

}  // namespace

// The server's side of one link.
class Sessions::LinkHandler final : public Link::Handler {
 public:
  LinkHandler(Sessions& sessions, std::shared_ptr<Engine> engine, EventLoop& loop,
              const Caller& caller, const v1::Hello& hello, std::shared_ptr<MemoryAccount> account)
      : sessions_(sessions),
        held_engine_(std::move(engine)),
        engine_(*held_engine_),
        lobby_of_(&engine_ == &sessions.engine_ ? sessions.cluster_ : nullptr),
        loop_(loop),
        caller_(caller),
        peer_(caller.read_only ? 0 : hello.server_id()),
        client_version_(Version::Of(hello).Name()),
        leads_reviews_(Version::Of(hello).Has(kReviews)),
        memory_(engine_, caller, std::move(account)) {}

  void set_link(const std::shared_ptr<Link>& link) { link_ = link; }
  LinkMemory& memory() { return memory_; }

  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override {
    if (!ForgetsLater(frame)) Forget(frame);
    if (frame.has_request())
      return OnRequest(std::move(*frame.mutable_request()), frame.message() != 0);
    memory_.Dismiss();
    if (frame.heartbeat()) {
      engine_.Heard(caller_);
      if (lobby_of_ != nullptr) lobby_of_->Heard(peer_);
      v1::Frame echo;
      echo.set_heartbeat(true);
      echo.set_review(leads_reviews_ && engine_.WantsReview(caller_));
      link_.lock()->Send(std::move(echo));
    } else if (frame.has_spans()) {
      sessions_.traces_.Accept(caller_, std::move(*frame.mutable_spans()));
    } else if (frame.goodbye()) {
      said_goodbye_ = true;
      returning_ = frame.returning();
      link_.lock()->Close(absl::OkStatus());
    }
    return nullptr;
  }

  void AfterFrame(const v1::Frame& frame) override {
    if (ForgetsLater(frame)) Forget(frame);
  }

  void OnSendFailed(uint64_t, const absl::Status& why) override { link_.lock()->Close(why); }

  void OnClosed(const absl::Status&) override {
    engine_.Disconnect(caller_, said_goodbye_, returning_);
    sessions_.Remove(caller_);
    memory_.account().Close();
  }

 private:
  // In a loop of small calls each forgets the one before, which need not delay its answer.
  static bool ForgetsLater(const v1::Frame& frame) {
    return frame.forget_size() == 1 && frame.has_request() && frame.message() == 0;
  }
  void Forget(const v1::Frame& frame) {
    if (frame.forget_size() == 0) return;
    engine_.Forget(caller_, {frame.forget().data(), static_cast<size_t>(frame.forget_size())});
  }

  std::shared_ptr<ReceiveBuffer> OnRequest(v1::Request&& head, bool chunked) {
    // One thread is fastest for one client's small calls, and for nothing else.
    const bool same_client = sessions_.last_client_.exchange(caller_.client) == caller_.client;
    const OperationTraits traits = TraitsOf(head);
    if (!same_client || !traits.frequent) loop_.UseAllThreads();
    const RequestArrival arrival = {caller_, head.call(), head.op_case(), Clock::now(),
                                    sessions_.door_ != nullptr && traits.frequent && !chunked
                                        ? &sessions_.door_->threads()
                                        : nullptr};
    LinkMemory::Admission admission = memory_.Admit(head);
    const auto streamed =
        chunked && head.train().gradients() > 0
            ? std::make_shared<StreamedCall>(link_, memory_.account(), head.call())
            : nullptr;
    // An open link keeps its account alive.
    auto reply = [&sessions = sessions_, &account = memory_.account(), link = link_, arrival,
                  streamed, long_head = std::move(admission.head)](Reply&& result) mutable {
      long_head = nullptr;
      const uint64_t sent_early = streamed != nullptr ? streamed->Conclude(result) : 0;
      const std::shared_ptr<Link> open = link.lock();
      if (open == nullptr) return;
      if (result.response.has_status()) sessions.AddLinks(*result.response.mutable_status());
      SendReply(*open, account, sessions.engine_.telemetry(), arrival, std::move(result),
                sent_early);
    };
    if (head.has_trace()) {
      reply(sessions_.Trace(caller_, head.trace()));
      return nullptr;
    }
    if (head.op_case() == v1::Request::OP_NOT_SET) {
      reply({UnknownOperation(client_version_, sessions_.version_.Name())});
      return nullptr;
    }
    if (lobby_of_ != nullptr) {
      reply(lobby_of_->Serve(caller_, head));
      return nullptr;
    }
    if (!engine_.Announce(caller_, head, std::move(reply), admission.entry)) return nullptr;
    if (!admission.refusal.ok()) {
      engine_.Deliver(caller_, std::move(head), admission.refusal);
      return nullptr;
    }
    const bool yields = !traits.writes && caller_.rank < 0;
    const PushReserver::Room room = engine_.RoomFor(caller_, head);
    absl::StatusOr<std::vector<Buffer>> blobs =
        AllocateBlobs(head.values(), [&](int, size_t size, bool) {
          const MemoryBudget::Spending spending({.first = room.get(), .yields = yields});
          absl::StatusOr<Buffer> blob = engine_.budget().Allocate(size);
          if (yields && blob.ok()) admission.entry->Pin(size);
          return blob;
        });
    if (!blobs.ok()) {
      engine_.Deliver(caller_, std::move(head), blobs.status());
      return nullptr;
    }
    const auto request = std::make_shared<v1::Request>(std::move(head));
    auto deliver = [&engine = engine_, arrival, request,
                    streamed](absl::StatusOr<std::vector<Buffer>> filled) {
      if (filled.ok()) CountUpload(engine.telemetry(), arrival, TotalBytes(*filled));
      auto values =
          filled.ok() ? DecodeValues(request->values(), *std::move(filled)) : filled.status();
      engine.Deliver(arrival.caller, std::move(*request), std::move(values),
                     streamed != nullptr && streamed->known_finite());
    };
    if (streamed == nullptr)
      return std::make_shared<ReceiveBuffer>(*std::move(blobs), std::move(deliver));
    auto buffer = std::make_shared<ReceiveBuffer>(*blobs, std::move(deliver));
    streamed->Watch(engine_, caller_, *request, *blobs, *buffer);
    return buffer;
  }

  Sessions& sessions_;
  const std::shared_ptr<Engine> held_engine_;
  Engine& engine_;
  // Set if the link is to a server of a cluster, and for no partition.
  ClusterService* const lobby_of_;
  EventLoop& loop_;
  const Caller caller_;
  // Hello.server_id.
  const uint64_t peer_;
  const std::string client_version_;
  const bool leads_reviews_;
  LinkMemory memory_;
  std::weak_ptr<Link> link_;
  std::atomic<bool> said_goodbye_ = false;
  std::atomic<bool> returning_ = false;
};

// Takes a feed off the list when it closes.
class Sessions::FeedOfLink final : public Link::Handler {
 public:
  FeedOfLink(Sessions& sessions, const Caller& caller, std::shared_ptr<FeedHandler> feed,
             const std::shared_ptr<MemoryAccount>& account)
      : sessions_(sessions),
        caller_(caller),
        feed_(std::move(feed)),
        account_(account),
        protection_(account->NewEntry(/*protects=*/true)) {}

  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override {
    return feed_->OnFrame(frame);
  }
  void OnSendFailed(uint64_t, const absl::Status&) override {}
  void OnClosed(const absl::Status&) override {
    sessions_.Remove(caller_);
    account_->Close();
  }

 private:
  Sessions& sessions_;
  const Caller caller_;
  const std::shared_ptr<FeedHandler> feed_;
  const std::shared_ptr<MemoryAccount> account_;
  const std::shared_ptr<MemoryAccount::Entry> protection_;
};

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
                           " cannot follow; upgrade the client to ", version_.Name());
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
  ASSIGN_OR_RETURN(v1::Welcome welcome, engine->Connect(caller, hello));
  if (cluster_ != nullptr && !hello.partition()) cluster_->Greet(caller, hello, welcome);
  const uint64_t greeted_epoch = welcome.cluster().epoch();
  const std::shared_ptr<MemoryAccount> account = NewAccount(*lane);
  auto handler = std::make_shared<LinkHandler>(*this, engine, lane->loop(), caller, hello, account);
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
  Open(lane,
       {caller, hello.chunk_bytes(), link, lane->peer(), account, engine.get(),
        engine->options().trainers, hello.watches()},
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
      std::make_shared<FeedOfLink>(*this, caller, feed, account));
  Open(lane, {caller, hello.chunk_bytes(), link, lane->peer(), account}, std::move(welcome),
       [&] { feed->set_link(link); });
  if (engine_.draining()) link->Close(absl::OkStatus());
  return absl::OkStatus();
}

void Sessions::Open(const std::shared_ptr<ServerLane>& lane, const OpenLink& link,
                    v1::Welcome welcome, const std::function<void()>& after_welcome) {
  version_.WriteTo(welcome);
  // The Welcome leaves only once the link is listed, so the client's bulk lanes always find it.
  v1::Frame frame;
  *frame.mutable_welcome() = std::move(welcome);
  link.link->Enqueue(frame).IgnoreError();
  if (after_welcome) after_welcome();
  OpenLink replaced = link;
  {
    MutexLock lock(mutex_);
    OpenLink& open = open_[link.caller.client];
    if (open.caller.epoch < link.caller.epoch) std::swap(open, replaced);
  }
  if (replaced.link != nullptr) replaced.link->Close(absl::OkStatus());
  link.link->Start(lane);
}

void Sessions::SendMap(const v1::ClusterMap& map) {
  v1::Frame frame;
  *frame.mutable_cluster() = map;
  for (const auto& link : Links([](const OpenLink& open) { return open.watches; }))
    link->Send(frame);
}

void Sessions::CloseLinksOf(const Engine& engine) {
  for (const auto& link : Links([&](const OpenLink& open) { return open.engine == &engine; }))
    link->Close(absl::OkStatus());
}

absl::Status Sessions::AddChannel(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                                  const v1::Hello& hello) {
  OpenLink open;
  {
    MutexLock lock(mutex_);
    if (auto found = open_.find(caller.client); found != open_.end()) open = found->second;
  }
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
                    .shared_memory = OffersSharedMemory(
                        engine_, caller.rank >= 0 ? open.trainers : 0,
                        cluster_ != nullptr ? caller.server_count : 1, open.chunk_bytes),
                    .door = door_,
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
    for (const std::shared_ptr<Link>& link : Links()) {
      if (link->silence() > timeout) link->Close(absl::OkStatus());
    }
  }
  loop.UseAllThreadsIfBusy();
  const Deadline next = After(period);
  engine_.timer().Schedule(next, [this, &loop, next] { CheckHeartbeats(loop, next); });
}

void Sessions::Drain(Deadline deadline) {
  v1::Frame goodbye;
  goodbye.set_goodbye(true);
  for (const std::shared_ptr<Link>& link : Links()) link->Send(goodbye);
  {
    MutexLock lock(mutex_);
    while (!open_.empty() && closed_.WaitUntil(mutex_, deadline)) {
    }
  }
  for (const std::shared_ptr<Link>& link : Links()) link->Close(absl::OkStatus());
  evictor_->set_on_wait(nullptr);
}

void Sessions::Remove(const Caller& caller) {
  MutexLock lock(mutex_);
  const auto found = open_.find(caller.client);
  if (found != open_.end() && found->second.caller.epoch == caller.epoch) open_.erase(found);
  if (open_.empty()) closed_.NotifyAll();
}

std::vector<std::shared_ptr<Link>> Sessions::Links(
    const std::function<bool(const OpenLink&)>& matches) {
  std::vector<std::shared_ptr<Link>> links;
  MutexLock lock(mutex_);
  links.reserve(open_.size());
  for (const auto& [client, open] : open_) {
    if (!matches || matches(open)) links.push_back(open.link);
  }
  return links;
}

Reply Sessions::Trace(const Caller& caller, const v1::Trace& request) {
  Reply reply = traces_.Fetch(caller, request);
  if (!reply.status.ok()) return reply;
  const auto is_other_client = [&](const OpenLink& open) {
    return open.caller.client != caller.client && open.engine != nullptr && !open.watches;
  };
  for (const auto& link : Links(is_other_client)) link->Send(TraceRelay::Prompt(request));
  return reply;
}

void Sessions::AddLinks(v1::ServerStatus& status) {
  constexpr int kMostLinks = 4096;
  std::map<int, v1::ServerStatus::Trainer*> by_rank;
  for (auto& trainer : *status.mutable_trainers()) by_rank[trainer.rank()] = &trainer;
  std::vector<OpenLink> links;
  {
    MutexLock lock(mutex_);
    for (const auto& [client, open] : open_) links.push_back(open);
  }
  for (const OpenLink& open : links) {
    const auto found = by_rank.find(open.caller.rank);
    if (found != by_rank.end()) found->second->set_address(open.address);
    const std::vector<std::string_view> kinds = open.link->ChannelKinds();
    if (kinds.empty() || open.engine == nullptr || status.links_size() == kMostLinks) continue;
    v1::ServerStatus::Link& link = *status.add_links();
    link.set_address(open.address);
    if (open.caller.rank >= 0) link.set_rank(open.caller.rank);
    for (const std::string_view kind : kinds) link.add_channels(std::string(kind));
  }
}

}  // namespace sluice
