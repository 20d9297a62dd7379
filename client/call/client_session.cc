#include "client/call/client_session.h"

#include <utility>

#include "client/call/bulk_settings.h"
#include "client/call/early_values.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/thread_pool.h"
#include "transport/link.h"
#include "transport/messages/spans.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

Reconnector::Options ReconnectorOptions(const ClientOptions& options,
                                        const ClientSession::Peer& peer, Dialer& dialer,
                                        Timer& timer) {
  return {
      .address = peer.address,
      .timeout = options.timeout,
      .channels = options.connections != 0 ? options.connections
                  : peer.is_partition      ? BulkLanesOfPartition(peer.count, CoreCount())
                                           : DefaultBulkLanes(options, CoreCount()),
      .fits_chunks = options.chunk_bytes == 0,
      .channel = {.chunk_bytes = options.chunk_bytes != 0 ? options.chunk_bytes
                                                          : DefaultChunkBytes(options, CoreCount()),
                  .shared_memory = options.shared_memory,
                  .sockets = UsesSockets(options) ? &dialer.sockets() : nullptr,
                  .timer = &timer}};
}

absl::Status StatusOf(const v1::Response& response, const std::string& server) {
  if (response.code() == 0) return absl::OkStatus();
  return {static_cast<absl::StatusCode>(response.code()),
          Cat(response.error(), " (server ", server, ")")};
}

// `indexes` has each value's in the whole answer, unless it is empty because `head` is all of that.
absl::StatusOr<std::vector<Buffer>> MemoryForAnswer(const CallTable::Call& call,
                                                    const v1::Response& head,
                                                    std::span<const int> indexes) {
  return AllocateBlobs(head.values(), [&](int i, size_t size, bool elements) {
    if (!elements || !call.memory_for) return Buffer::Allocate(size);
    return call.memory_for(head.values(i), indexes.empty() ? i : indexes[i], size);
  });
}

}  // namespace

ClientSession::ClientSession(const ClientOptions& options, Peer peer, Dialer& dialer, Timer& timer,
                             ClientTrace& trace, std::function<void()> on_review)
    : options_(options),
      client_id_(RandomId()),
      peer_(std::move(peer)),
      sockets_(dialer.sockets()),
      trace_(trace),
      on_review_(std::move(on_review)),
      reconnector_(ReconnectorOptions(options, peer_, dialer, timer), dialer, timer, *this) {
  reconnector_.Start();
}

absl::Status ClientSession::CheckCapability(const v1::Request& request,
                                            const OperationTraits& traits) const {
  if (traits.capability.empty()) return absl::OkStatus();
  MutexLock lock(mutex_);
  return CheckCapabilityLocked(request, traits);
}

absl::Status ClientSession::CheckCapabilityLocked(const v1::Request& request,
                                                  const OperationTraits& traits) const {
  if (server_version_.Has(traits.capability)) return absl::OkStatus();
  return MissingCapability(request, traits.capability, Version::Current(), address(),
                           server_version_);
}

uint64_t ClientSession::Queue(Exchange exchange, const OperationTraits& traits, Deadline deadline,
                              Done done) {
  auto call = std::make_shared<Call>();
  v1::Request& request = *call->head.mutable_request() = std::move(exchange.request);
  call->traits = traits;
  call->blobs = EncodeValues(exchange.values, *request.mutable_values());
  call->bytes = TotalBytes(call->blobs);
  call->began = Clock::now();
  call->deadline = deadline;
  call->training = request.ordered() || traits.trains;
  call->leaves_state = request.has_declare() || (call->training && options_.rank);
  call->memory_for = std::move(exchange.memory_for);
  call->on_early = std::move(exchange.on_early);
  call->done = std::move(done);

  MutexLock lock(mutex_);
  // An earlier call's answer could overwrite the early one of this.
  if (request.train().streams() && calls_.AnyPulls()) request.mutable_train()->clear_streams();
  absl::Status refusal = refusal_;
  if (call->training) refusal.Update(training_lost_);
  // The server may have been replaced since the caller checked.
  refusal.Update(CheckCapabilityLocked(request, traits));
  return calls_.Add(call, refusal);
}

void ClientSession::Cancel(uint64_t call) {
  if (call == 0) return;
  MutexLock lock(mutex_);
  if (calls_.Remove(call) != nullptr) calls_.SendHeartbeat();
}

void ClientSession::Flush() {
  CallTable::Failures failed;
  std::shared_ptr<Link> link;
  uint64_t epoch = 0;
  bool open_channels = false;
  bool hang_up = false;
  {
    MutexLock lock(mutex_);
    calls_.SendQueued();
    failed = calls_.TakeFailures();
    link = calls_.link();
    epoch = epoch_;
    open_channels = calls_.sent_chunks() && !std::exchange(channels_requested_, true);
    hang_up = server_stopping_ && calls_.idle();
  }
  if (open_channels) reconnector_.OpenChannels(epoch);
  if (link != nullptr && hang_up) link->Close(Unavailable("it stopped"));
  if (link != nullptr) link->Flush();
  for (auto& [call, why] : failed) call->done({std::move(why)});
}

uint64_t ClientSession::instance() const {
  MutexLock lock(mutex_);
  return welcome_ ? welcome_->instance() : 0;
}

void ClientSession::SayGoodbye(bool returning) {
  if (trace_.recorder().leased()) SendFrame(trace_.Take());
  reconnector_.StopDialing();
  OnRefused(Cancelled("the client was closed"));
  v1::Frame goodbye;
  goodbye.set_goodbye(true);
  goodbye.set_returning(returning);
  SendFrame(std::move(goodbye));
}

void ClientSession::OnDialing(v1::Hello& hello) {
  hello.set_client(client_id_);
  hello.set_server_index(peer_.index);
  hello.set_server_count(peer_.count);
  if (peer_.is_partition) hello.set_partition(true);
  hello.set_patience_ms(absl::ToInt64Milliseconds(options_.timeout));
  if (options_.rank) hello.set_rank(*options_.rank);
  Version::Current().WriteTo(hello);
  MutexLock lock(mutex_);
  epoch_ = hello.epoch();
  if (options_.rank && welcome_ && calls_.trained()) {
    hello.set_instance(welcome_->instance());
    hello.set_checkpoint_folder(welcome_->checkpoint_folder());
  }
  calls_.ListUnfinished(hello);
}

void ClientSession::OnConnected(const std::shared_ptr<Link>& link, const v1::Welcome& welcome) {
  MutexLock lock(mutex_);
  calls_.Attach(link);
  if (welcome_ && WasForgotten(welcome)) OnForgotten(welcome, *welcome_);
  in_touch_at_ = Clock::now();
  welcomed_epoch_ = epoch_;
  welcome_ = welcome;
  server_version_ = Version::Of(welcome);
  channels_requested_ = server_stopping_ = false;
  calls_.FailEach([this](const Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return CheckCapabilityLocked(call.head.request(), call.traits);
  });
}

bool ClientSession::WasForgotten(const v1::Welcome& welcome) const {
  if (welcome.instance() != welcome_->instance()) return true;
  // A new primary has no record of a client none of whose calls has applied.
  if (peer_.is_partition && !WasLongAway()) return false;
  return !welcome.known() || welcome.known_since() > welcomed_epoch_;
}

// Half of the time for which a server keeps the record.
bool ClientSession::WasLongAway() const {
  return Since(in_touch_at_) > 10 * absl::Milliseconds(welcome_->heartbeat_timeout_ms());
}

void ClientSession::OnForgotten(const v1::Welcome& welcome, const v1::Welcome& previous) {
  const bool restarted = welcome.instance() != previous.instance();
  const std::string what = Cat(
      "server ", address(), restarted ? " restarted" : " gave up on this client after a silence");
  // A trainer does not get this far after a restart: the server turns it away.
  if (calls_.trained() && !welcome.follows_checkpoints() &&
      (!restarted || welcome.checkpoint_folder() == 0)) {
    training_lost_ = restarted ? DataLoss(what, " empty, so what this client declared is lost")
                               : Aborted(what, "; connect anew, and resume");
    calls_.FailWhere([](const Call& call) { return call.training; }, training_lost_);
  }
  // A writer's question for the current version waits for none.
  calls_.FailWhere(
      [&](const Call& call) { return restarted && call.head.request().follow().min_version() > 0; },
      Aborted(what, ", and its versions begin again; follow once more"));
  calls_.FailWhere([](const Call& call) { return call.ever_sent && !call.traits.repeatable; },
                   Aborted(what, " during the call, which may or may not have applied"));
}

void ClientSession::OnDisconnected() {
  MutexLock lock(mutex_);
  calls_.Detach();
}

void ClientSession::OnRefused(const absl::Status& why) {
  MutexLock lock(mutex_);
  refusal_ = why;
  calls_.FailEach([&](const Call&) { return why; });
}

void ClientSession::OnLost(const absl::Status& why) {
  MutexLock lock(mutex_);
  calls_.FailWhere([&](const Call& call) { return Since(call.began) > options_.timeout; }, why);
}

bool ClientSession::IsInTouch() const {
  MutexLock lock(mutex_);
  return calls_.link() != nullptr && calls_.link()->silence() < absl::Seconds(4);
}

void ClientSession::OnHeartbeatDue() {
  MutexLock lock(mutex_);
  calls_.SendHeartbeat();
  if (calls_.link() != nullptr && !WasLongAway()) in_touch_at_ = Clock::now();
}

std::shared_ptr<ReceiveBuffer> ClientSession::OnFrame(uint64_t epoch, v1::Frame& frame) {
  if (frame.has_response()) {
    return OnResponse(epoch, std::move(*frame.mutable_response()), frame.message() != 0);
  }
  if (frame.has_trace_prompt()) SendFrame(trace_.Answer(frame.trace_prompt()));
  if (frame.review() && on_review_) on_review_();
  if (frame.goodbye()) {
    {
      MutexLock lock(mutex_);
      server_stopping_ = epoch == epoch_;
    }
    Flush();
  }
  return nullptr;
}

void ClientSession::OnSendFailed(uint64_t epoch, uint64_t message, const absl::Status& why) {
  {
    MutexLock lock(mutex_);
    if (epoch != epoch_) return;
    calls_.FailWhere([&](const Call& call) { return call.message == message; }, why);
  }
  Flush();
}

std::shared_ptr<ReceiveBuffer> ClientSession::OnResponse(uint64_t epoch, v1::Response&& response,
                                                         bool chunked) {
  const uint64_t id = response.call();
  if (response.gave_way() && Repeat(epoch, id)) return nullptr;
  CallTable::CallPtr call;
  std::shared_ptr<EarlyValues> early;
  bool open_channels = false;
  {
    MutexLock lock(mutex_);
    if (epoch == epoch_) call = calls_.Find(id);
    if (call == nullptr) return nullptr;
    if (!chunked && call->message == 0 && call->traits.frequent) sockets_.NoteSmallCall();
    // Nothing is left to abandon.
    if (response.code() == 0 && response.early().empty()) call->message = 0;
    if (response.confirms_early()) {
      early = call->early;
    } else {
      call->CloseBuffers();
    }
    open_channels = chunked && !std::exchange(channels_requested_, true);
  }
  if (open_channels) reconnector_.OpenChannels(epoch);
  if (response.confirms_early() ? early == nullptr : !response.early().empty() && !call->on_early) {
    Complete(epoch, id, {DataLoss("server ", address(), " has mixed up its early answers")});
    return nullptr;
  }
  return response.early().empty() ? ReceiveLast(epoch, call, std::move(response), early)
                                  : ReceiveEarly(epoch, call, std::move(response));
}

bool ClientSession::Repeat(uint64_t epoch, uint64_t id) {
  {
    MutexLock lock(mutex_);
    if (!IsOpen(epoch, id) || !calls_.Repeat(calls_.Find(id))) return false;
  }
  Flush();
  return true;
}

std::shared_ptr<ReceiveBuffer> ClientSession::ReceiveEarly(uint64_t epoch,
                                                           const CallTable::CallPtr& call,
                                                           v1::Response head) {
  const uint64_t id = call->id;
  const auto early = EarlyValues::Of(head);
  auto blobs = early.ok() ? MemoryForAnswer(*call, head, (*early)->indexes()) : early.status();
  if (!blobs.ok()) {
    Complete(epoch, id, {blobs.status()});
    return nullptr;
  }
  auto arrived = [this, epoch, id, weak = std::weak_ptr(*early),
                  head = std::move(head)](absl::StatusOr<std::vector<Buffer>> filled) {
    std::optional<Answer> whole;
    if (const std::shared_ptr<EarlyValues> open = weak.lock()) {
      MutexLock lock(mutex_);
      whole = open->OnValues(filled.ok() ? DecodeValues(head.values(), *std::move(filled))
                                         : filled.status());
    }
    if (whole) Complete(epoch, id, *std::move(whole));
  };
  auto buffer = std::make_shared<ReceiveBuffer>(*std::move(blobs), std::move(arrived));
  (*early)->set_buffer(buffer);
  MutexLock lock(mutex_);
  if (!IsOpen(epoch, id)) return nullptr;
  call->on_early();
  call->early = *early;
  return buffer;
}

std::shared_ptr<ReceiveBuffer> ClientSession::ReceiveLast(
    uint64_t epoch, const CallTable::CallPtr& call, v1::Response&& head,
    const std::shared_ptr<EarlyValues>& early) {
  const uint64_t id = call->id;
  auto answered = [this, epoch, id, early](Answer&& answer) {
    if (early == nullptr) return Complete(epoch, id, std::move(answer));
    std::optional<Answer> whole;
    {
      MutexLock lock(mutex_);
      whole = early->OnConfirmed(std::move(answer));
    }
    if (whole) Complete(epoch, id, *std::move(whole));
  };
  if (head.values().empty()) {
    absl::Status status = StatusOf(head, address());
    answered({std::move(status), true, std::move(head)});
    return nullptr;
  }
  const auto indexes =
      early != nullptr ? early->IndexesOfOthers(head.values_size()) : std::vector<int>();
  auto blobs = indexes.ok() ? MemoryForAnswer(*call, head, *indexes) : indexes.status();
  if (!blobs.ok()) {
    Complete(epoch, id, {blobs.status()});
    return nullptr;
  }
  const Clock::time_point began = trace_.recorder().leased() ? Clock::now() : Clock::time_point();
  auto arrived = [this, began, answered = std::move(answered),
                  head = std::move(head)](absl::StatusOr<std::vector<Buffer>> filled) mutable {
    if (began != Clock::time_point() && filled.ok()) {
      RecordSpan(began, "receive", TotalBytes(*filled));
    }
    auto values = filled.ok() ? DecodeValues(head.values(), *std::move(filled)) : filled.status();
    if (!values.ok()) return answered({values.status()});
    answered({absl::OkStatus(), true, std::move(head), *std::move(values)});
  };
  auto buffer = std::make_shared<ReceiveBuffer>(*std::move(blobs), std::move(arrived));
  MutexLock lock(mutex_);
  return IsOpen(epoch, id) ? call->response_buffer = buffer : nullptr;
}

bool ClientSession::IsOpen(uint64_t epoch, uint64_t call) const {
  return epoch == epoch_ && calls_.link() != nullptr && calls_.Find(call) != nullptr;
}

void ClientSession::Complete(uint64_t epoch, uint64_t id, Answer&& answer) {
  CallTable::CallPtr call;
  {
    MutexLock lock(mutex_);
    if (epoch == epoch_) call = calls_.Remove(id);
  }
  if (call == nullptr) return;
  if (trace_.recorder().leased()) {
    RecordSpan(call->began, OpName(call->head.request().op_case()), call->bytes);
  }
  call->blobs.clear();
  call->memory_for = nullptr;
  std::exchange(call->done, nullptr)(std::move(answer));
  Flush();
}

void ClientSession::SendFrame(v1::Frame frame) {
  {
    MutexLock lock(mutex_);
    if (calls_.link() != nullptr) calls_.link()->Enqueue(frame).IgnoreError();
  }
  Flush();
}

void ClientSession::RecordSpan(Clock::time_point began, std::string name, uint64_t bytes) {
  trace_.recorder().AddSince(began, std::move(name), "server " + address(), FormatBytes(bytes));
}

}  // namespace sluice
