#include "server/rpc/sessions.h"

#include <utility>

#include "absl/strings/str_replace.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {

// What it takes to count and trace a request when its answer leaves.
struct RequestArrival {
  Caller caller;
  uint64_t call;
  int kind;
  Clock::time_point began;
};

namespace {

constexpr size_t kMaxUnfinishedUploads = 4096;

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

void SendReply(Link& link, Telemetry& telemetry, const RequestArrival& arrival, Reply reply) {
  v1::Frame frame;
  v1::Response& response = *frame.mutable_response() = std::move(reply.response);
  response.set_call(arrival.call);
  response.set_code(static_cast<int>(reply.status.code()));
  response.set_error(std::string(reply.status.message()));
  std::vector<Buffer> blobs = EncodeValues(reply.values, *response.mutable_values());
  const uint64_t bytes = TotalBytes(blobs);
  const absl::Status queued = link.Enqueue(frame, std::move(blobs)).status();
  if (!queued.ok()) return SendReply(link, telemetry, arrival, {queued});
  reply.values.clear();
  CountAnswer(telemetry, arrival, reply.status, bytes);
  link.Flush();
}

// gRPC gives a URI, such as "ipv6:%5B::1%5D:4711".
std::string PeerAddress(const std::string& peer) {
  return absl::StrReplaceAll(peer, {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", "["}, {"%5D", "]"}});
}

grpc::ByteBuffer WelcomeFrame(v1::Welcome welcome) {
  v1::Frame frame;
  *frame.mutable_welcome() = std::move(welcome);
  return EncodeFrame(frame);
}

}  // namespace

// The server's side of one link.
class Sessions::Session final : public Link::Handler {
 public:
  Session(Sessions& sessions, EventLoop& loop, const Caller& caller)
      : sessions_(sessions), engine_(sessions.engine_), loop_(loop), caller_(caller) {}

  void set_link(const std::shared_ptr<Link>& link) { link_ = link; }

  std::shared_ptr<Inbox> OnFrame(v1::Frame& frame) override {
    if (frame.forget_size() > 0) {
      engine_.Forget(caller_, {frame.forget().data(), static_cast<size_t>(frame.forget_size())});
    }
    if (frame.has_request()) return OnRequest(std::move(*frame.mutable_request()));
    if (frame.heartbeat()) {
      engine_.Heard(caller_);
      frame.clear_forget();
      link_.lock()->Send(frame);
    } else if (frame.has_spans()) {
      sessions_.traces_.Accept(caller_, std::move(*frame.mutable_spans()));
    } else if (frame.goodbye()) {
      for_good_ = true;
      returning_ = frame.returning();
      link_.lock()->Close(absl::OkStatus());
    }
    return nullptr;
  }

  void OnSendFailed(uint64_t, const absl::Status& why) override { link_.lock()->Close(why); }

  void OnClosed(const absl::Status&) override {
    engine_.Disconnect(caller_, for_good_, returning_);
    sessions_.Remove(caller_);
  }

 private:
  std::shared_ptr<Inbox> OnRequest(v1::Request head) {
    // One thread is fastest for one client's small calls, and for nothing else.
    const bool same_client = sessions_.last_client_.exchange(caller_.client) == caller_.client;
    if (!same_client || !(head.has_put() || head.has_get() || head.has_train())) loop_.Rouse();
    const RequestArrival arrival = {caller_, head.call(), head.op_case(), Clock::now()};
    auto reply = [&sessions = sessions_, link = link_, arrival](Reply result) {
      const std::shared_ptr<Link> open = link.lock();
      if (open == nullptr) return;
      if (result.response.has_status()) sessions.AddAddresses(*result.response.mutable_status());
      SendReply(*open, sessions.engine_.telemetry(), arrival, std::move(result));
    };
    if (head.has_trace()) {
      reply(sessions_.Trace(caller_, head.trace()));
      return nullptr;
    }
    if (!engine_.Announce(caller_, head, std::move(reply))) return nullptr;
    absl::StatusOr<std::vector<Buffer>> blobs = AllocateBlobs(
        head.values(), [this](int, size_t size, bool) { return engine_.budget().Allocate(size); });
    if (!blobs.ok()) {
      engine_.Deliver(caller_, std::move(head), blobs.status());
      return nullptr;
    }
    auto deliver = [&engine = engine_, arrival,
                    request = std::move(head)](absl::StatusOr<std::vector<Buffer>> filled) mutable {
      if (filled.ok()) CountUpload(engine.telemetry(), arrival, TotalBytes(*filled));
      auto values =
          filled.ok() ? DecodeValues(request.values(), *std::move(filled)) : filled.status();
      engine.Deliver(arrival.caller, std::move(request), std::move(values));
    };
    return std::make_shared<Inbox>(*std::move(blobs), std::move(deliver));
  }

  Sessions& sessions_;
  Engine& engine_;
  EventLoop& loop_;
  const Caller caller_;
  std::weak_ptr<Link> link_;
  std::atomic<bool> for_good_ = false;
  std::atomic<bool> returning_ = false;
};

void Sessions::Accept(const std::shared_ptr<ServerLane>& lane, Access access) {
  lane->Read([this, lane, access](bool ok) {
    const absl::Status status = ok ? Greet(lane, access) : InvalidArgument("no Hello came");
    if (!status.ok()) lane->Finish(status);
  });
}

absl::Status Sessions::Greet(const std::shared_ptr<ServerLane>& lane, Access access) {
  ASSIGN_OR_RETURN(const ParsedFrame parsed, ParseFrame(lane->received()));
  if (!parsed.frame.has_hello()) return InvalidArgument("the first frame must be a Hello");
  const v1::Hello& hello = parsed.frame.hello();
  if (hello.chunk_bytes() < kMinChunkBytes || hello.chunk_bytes() > kMaxChunkBytes) {
    return InvalidArgument("chunks must have ", kMinChunkBytes, " to ", kMaxChunkBytes,
                           " bytes, not ", hello.chunk_bytes());
  }
  if (hello.rank() < 0) return InvalidArgument("rank ", hello.rank(), " is negative");
  const Caller caller = {.client = SessionId(hello.client(), access),
                         .epoch = hello.epoch(),
                         .rank = hello.has_rank() ? hello.rank() : -1,
                         .read_only = access == Access::kRead,
                         .server_index = static_cast<uint16_t>(hello.server_index()),
                         .server_count = static_cast<uint16_t>(hello.server_count())};
  return hello.bulk() ? AddBulkLane(lane, caller, hello) : Begin(lane, caller, hello);
}

absl::Status Sessions::Begin(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                             const v1::Hello& hello) {
  ASSIGN_OR_RETURN(v1::Welcome welcome, engine_.Connect(caller, hello));
  auto session = std::make_shared<Session>(*this, lane->loop(), caller);
  auto link = std::make_shared<Link>(
      Link::Options{.chunk_bytes = hello.chunk_bytes(), .max_unfinished = kMaxUnfinishedUploads},
      session);
  session->set_link(link);
  // As the link's first frame, the welcome cannot be overtaken by a lane that it lets in.
  v1::Frame frame;
  *frame.mutable_welcome() = std::move(welcome);
  link->Enqueue(frame).IgnoreError();
  Open replaced = {caller, hello.chunk_bytes(), link, PeerAddress(lane->context().peer())};
  {
    MutexLock lock(mutex_);
    Open& open = open_[caller.client];
    if (open.caller.epoch < caller.epoch) std::swap(open, replaced);
  }
  if (replaced.link != nullptr) replaced.link->Close(absl::OkStatus());
  link->AddLane(lane);
  if (engine_.draining()) link->Close(absl::OkStatus());
  return absl::OkStatus();
}

absl::Status Sessions::AddBulkLane(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                                   const v1::Hello& hello) {
  Open open;
  {
    MutexLock lock(mutex_);
    if (auto found = open_.find(caller.client); found != open_.end()) open = found->second;
  }
  if (open.link == nullptr || open.caller.epoch != caller.epoch ||
      open.caller.read_only != caller.read_only) {
    return Unavailable("there is no such link to join");
  }
  auto segment = std::make_shared<std::unique_ptr<SharedSegment>>();
  v1::Welcome welcome;
  if (engine_.options().shared_memory && hello.host() == SharedSegment::HostId()) {
    *segment = SharedSegment::Create(open.chunk_bytes, engine_.budget()).value_or(nullptr);
    if (*segment != nullptr) *welcome.mutable_segment() = (*segment)->offer();
  }
  lane->Write(WelcomeFrame(std::move(welcome)), false, [lane, open, segment](bool written) {
    if (!written) return;
    lane->Read([lane, open, segment](bool ok) {
      if (!ok) return lane->Cancel();
      const absl::StatusOr<ParsedFrame> answer = ParseFrame(lane->received());
      if (!answer.ok() || !answer->frame.has_mapped()) return lane->Cancel();
      open.link->AddLane(lane, answer->frame.mapped() ? std::move(*segment) : nullptr);
    });
  });
  return absl::OkStatus();
}

void Sessions::CloseSilent() {
  for (const std::shared_ptr<Link>& link : Links()) {
    if (link->silence() > engine_.options().heartbeat_timeout) link->Close(absl::OkStatus());
  }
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
}

void Sessions::Remove(const Caller& caller) {
  MutexLock lock(mutex_);
  const auto found = open_.find(caller.client);
  if (found != open_.end() && found->second.caller.epoch == caller.epoch) open_.erase(found);
  if (open_.empty()) closed_.NotifyAll();
}

std::vector<std::shared_ptr<Link>> Sessions::Links(uint64_t except_client) {
  std::vector<std::shared_ptr<Link>> links;
  MutexLock lock(mutex_);
  links.reserve(open_.size());
  for (const auto& [client, open] : open_) {
    if (client != except_client) links.push_back(open.link);
  }
  return links;
}

Reply Sessions::Trace(const Caller& caller, const v1::Trace& request) {
  Reply reply = traces_.Fetch(caller, request);
  if (!reply.status.ok()) return reply;
  for (const auto& link : Links(caller.client)) link->Send(TraceRelay::Prompt(request));
  return reply;
}

void Sessions::AddAddresses(v1::ServerStatus& status) {
  std::map<int, v1::ServerStatus::Trainer*> by_rank;
  for (auto& trainer : *status.mutable_trainers()) by_rank[trainer.rank()] = &trainer;
  MutexLock lock(mutex_);
  for (const auto& [client, open] : open_) {
    const auto found = by_rank.find(open.caller.rank);
    if (found != by_rank.end()) found->second->set_address(open.address);
  }
}

}  // namespace sluice
