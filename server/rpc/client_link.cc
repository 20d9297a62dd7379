#include "server/rpc/client_link.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "server/rpc/streamed_call.h"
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

// For a read that gave way to a write. The client repeats it at once, so the delay paces the
// attempts.
void AskToRepeat(Engine& engine, const std::weak_ptr<Link>& link, MemoryAccount& account,
                 const RequestArrival& arrival, const absl::Status& refusal) {
  engine.timer().Schedule(
      After(absl::Milliseconds(5)), [&engine, link, &account, arrival, refusal] {
        Reply reply = {refusal};
        reply.response.set_gave_way(true);
        if (const std::shared_ptr<Link> open = link.lock())
          SendReply(*open, account, engine.telemetry(), arrival, std::move(reply), 0);
      });
}

// In a loop of small calls each forgets the one before, which need not delay its answer.
bool ForgetsLater(const v1::Frame& frame) {
  return frame.forget_size() == 1 && frame.has_request() && frame.message() == 0;
}

}  // namespace

ClientLink::ClientLink(Shared& shared, std::shared_ptr<Engine> engine, ClusterService* lobby_of,
                       EventLoop& loop, const Caller& caller, const v1::Hello& hello,
                       std::shared_ptr<MemoryAccount> account)
    : shared_(shared),
      held_engine_(std::move(engine)),
      engine_(*held_engine_),
      lobby_of_(lobby_of),
      loop_(loop),
      caller_(caller),
      peer_(caller.read_only ? 0 : hello.server_id()),
      client_version_(Version::Of(hello).Name()),
      leads_reviews_(Version::Of(hello).Has(kReviews)),
      memory_(engine_, caller, std::move(account)) {}

std::shared_ptr<ReceiveBuffer> ClientLink::OnFrame(v1::Frame& frame) {
  if (!ForgetsLater(frame)) Forget(frame);
  if (frame.has_request())
    return OnRequest(std::move(*frame.mutable_request()), frame.message() != 0);
  memory_.Dismiss();
  if (frame.heartbeat()) {
    engine_.clients().Heard(caller_);
    if (lobby_of_ != nullptr) lobby_of_->Heard(peer_);
    v1::Frame echo;
    echo.set_heartbeat(true);
    echo.set_review(leads_reviews_ && engine_.clients().WantsReview(caller_));
    link_.lock()->Send(std::move(echo));
  } else if (frame.has_spans()) {
    shared_.traces.Accept(caller_, std::move(*frame.mutable_spans()));
  } else if (frame.goodbye()) {
    said_goodbye_ = true;
    returning_ = frame.returning();
    link_.lock()->Close(absl::OkStatus());
  }
  return nullptr;
}

void ClientLink::AfterFrame(const v1::Frame& frame) {
  if (ForgetsLater(frame)) Forget(frame);
}

void ClientLink::OnClosed(const absl::Status&) {
  engine_.clients().Disconnect(caller_, said_goodbye_, returning_);
  shared_.links.Remove(caller_);
  memory_.account().Close();
}

void ClientLink::Forget(const v1::Frame& frame) {
  if (frame.forget_size() == 0) return;
  engine_.clients().Forget(caller_,
                           {frame.forget().data(), static_cast<size_t>(frame.forget_size())});
}

std::shared_ptr<ReceiveBuffer> ClientLink::OnRequest(v1::Request&& head, bool chunked) {
  // One thread is fastest for one client's small calls, and for nothing else.
  const bool same_client = shared_.last_client.exchange(caller_.client) == caller_.client;
  const OperationTraits traits = TraitsOf(head);
  if (!same_client || !traits.frequent) loop_.UseAllThreads();
  const RequestArrival arrival = {
      caller_, head.call(), head.op_case(), Clock::now(),
      shared_.door != nullptr && traits.frequent && !chunked ? &shared_.door->threads() : nullptr};
  LinkMemory::Admission admission = memory_.Admit(head);
  const auto streamed = chunked && head.train().gradients() > 0
                            ? std::make_shared<StreamedCall>(link_, memory_.account(), head.call())
                            : nullptr;
  const bool yields = !traits.writes && caller_.rank < 0;
  // An open link keeps its account alive.
  auto reply = [&shared = shared_, &account = memory_.account(), &engine = engine_, link = link_,
                arrival, streamed, yields, reclaims = memory_.reclaims_before(),
                long_head = std::move(admission.head)](Reply&& result) mutable {
    long_head = nullptr;
    const uint64_t sent_early = streamed != nullptr ? streamed->Conclude(result) : 0;
    const std::shared_ptr<Link> open = link.lock();
    if (open == nullptr) return;
    if (yields && absl::IsResourceExhausted(result.status) &&
        engine.budget().ReclaimedSince(reclaims)) {
      return AskToRepeat(engine, link, account, arrival, result.status);
    }
    if (result.response.has_status()) shared.links.Report(*result.response.mutable_status());
    SendReply(*open, account, shared.telemetry, arrival, std::move(result), sent_early);
  };
  if (head.has_trace()) {
    reply(Trace(head.trace()));
    return nullptr;
  }
  if (head.op_case() == v1::Request::OP_NOT_SET) {
    reply({UnknownOperation(client_version_, shared_.version.Name())});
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

Reply ClientLink::Trace(const v1::Trace& request) {
  Reply reply = shared_.traces.Fetch(caller_, request);
  if (!reply.status.ok()) return reply;
  const auto is_other_client = [&](const OpenLink& open) {
    return open.caller.client != caller_.client && open.engine != nullptr && !open.watches;
  };
  for (const auto& link : shared_.links.Select(is_other_client))
    link->Send(TraceRelay::Prompt(request));
  return reply;
}

}  // namespace sluice
