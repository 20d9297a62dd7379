#include "client/call/connection.h"

#include <algorithm>
#include <utility>

#include "client/call/bulk_settings.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/thread_pool.h"
#include "transport/link.h"

namespace sluice {
namespace {

constexpr absl::Duration kFirstBackoff = absl::Milliseconds(10);
constexpr absl::Duration kLongestBackoff = absl::Milliseconds(500);
constexpr absl::Duration kDialTimeout = absl::Seconds(10);

// Whether trying again could not help.
bool IsRefusal(const absl::Status& status) {
  return absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status) ||
         absl::IsInvalidArgument(status) || absl::IsUnimplemented(status) ||
         absl::IsAborted(status) || absl::IsDataLoss(status);
}

// Ends a bulk lane's handshake, and gives the lane to its link.
void AttachBulkLane(const std::shared_ptr<Link>& link, const std::shared_ptr<Lane>& lane,
                    const v1::Welcome& welcome, size_t chunk_bytes) {
  auto segment = std::make_shared<std::unique_ptr<SharedSegment>>();
  if (welcome.has_segment()) {
    *segment = SharedSegment::Open(welcome.segment(), chunk_bytes).value_or(nullptr);
  }
  v1::Frame answer;
  answer.set_mapped(*segment != nullptr);
  lane->Write(EncodeFrame(answer), false, [link, lane, segment](bool ok) {
    if (!ok) return link->Close(Unavailable("the connection broke"));
    link->AddLane(lane, std::move(*segment));
  });
}

}  // namespace

// The client's side of one link.
class Connection::Handler final : public Link::Handler {
 public:
  Handler(Connection& connection, uint64_t epoch) : connection_(connection), epoch_(epoch) {}

  std::shared_ptr<Inbox> OnFrame(v1::Frame& frame) override {
    if (frame.has_response()) {
      return connection_.OnResponse(epoch_, std::move(*frame.mutable_response()),
                                    frame.message() != 0);
    }
    if (frame.has_trace_prompt()) {
      connection_.SendSpans(connection_.trace_.Answer(frame.trace_prompt()));
    }
    if (frame.goodbye()) {
      {
        MutexLock lock(connection_.mutex_);
        connection_.server_stopping_ = connection_.epoch_ == epoch_;
      }
      connection_.Flush();
    }
    return nullptr;
  }

  void OnSendFailed(uint64_t message, const absl::Status& why) override {
    {
      MutexLock lock(connection_.mutex_);
      if (connection_.epoch_ != epoch_) return;
      connection_.FailWhere([&](const Outstanding& call) { return call.message == message; }, why);
    }
    connection_.Flush();
  }

  void OnClosed(const absl::Status& why) override { connection_.OnClosed(why); }

 private:
  Connection& connection_;
  const uint64_t epoch_;
};

Connection::Connection(const ClientOptions& options, uint64_t client, int index, Dialer& dialer,
                       Timer& timer, ClientTrace& trace)
    : options_(options),
      client_(client),
      index_(index),
      dialer_(dialer),
      timer_(timer),
      trace_(trace) {
  Dial();
}

absl::StatusOr<v1::Welcome> Connection::AwaitWelcome(Deadline deadline) {
  MutexLock lock(mutex_);
  while (!welcome_ && refusal_.ok() && changed_.WaitUntil(mutex_, deadline)) {
  }
  if (welcome_) return *welcome_;
  RETURN_IF_ERROR(refusal_);
  return Unavailable("cannot reach server ", address(), " in ", FormatSeconds(options_.timeout),
                     ": ", last_error_.ok() ? "it does not answer" : last_error_.message());
}

uint64_t Connection::instance() const {
  MutexLock lock(mutex_);
  return welcome_ ? welcome_->instance() : 0;
}

std::string Connection::Describe() const {
  MutexLock lock(mutex_);
  return DescribeLocked();
}

void Connection::SayGoodbye(bool returning) {
  if (trace_.recorder().leased()) SendSpans(trace_.Take());
  {
    MutexLock lock(mutex_);
    refusal_ = Cancelled("the client was closed");
    FailWhere([](const Outstanding&) { return true; }, refusal_);
    v1::Frame goodbye;
    goodbye.set_goodbye(true);
    goodbye.set_returning(returning);
    if (link_ != nullptr) link_->Enqueue(goodbye).IgnoreError();
  }
  Flush();
}

void Connection::Close(Deadline deadline) {
  std::shared_ptr<Link> link;
  std::vector<std::weak_ptr<Lane>> dialed;
  {
    MutexLock lock(mutex_);
    while (link_ != nullptr && changed_.WaitUntil(mutex_, deadline)) {
    }
    link = link_;
    dialed.swap(dialed_);
  }
  if (link != nullptr) link->Close(absl::OkStatus());
  for (const std::weak_ptr<Lane>& weak : dialed) {
    if (const std::shared_ptr<Lane> lane = weak.lock()) lane->Cancel();
  }
}

v1::Hello Connection::NewHello() const {
  v1::Hello hello;
  hello.set_client(client_);
  hello.set_epoch(epoch_);
  if (options_.rank) hello.set_rank(*options_.rank);
  if (options_.rank && trained_) {
    hello.set_instance(welcome_->instance());
    hello.set_checkpoint_folder(welcome_->checkpoint_folder());
  }
  hello.set_server_index(index_);
  hello.set_server_count(options_.servers.size());
  hello.set_chunk_bytes(options_.chunk_bytes);
  return hello;
}

void Connection::Dial() {
  MutexLock lock(mutex_);
  if (!refusal_.ok()) return;
  if (++epoch_ == 1) timer_.Schedule(Clock::now(), [this] { Tick(Clock::now()); });
  v1::Hello hello = NewHello();
  for (const auto& [id, call] : calls_) hello.add_unfinished(id);
  forget_.clear();
  dialing_since_ = Clock::now();
  dialed_ = {dialer_.Dial(address(), std::move(hello), [this](const auto& lane, auto welcome) {
    OnDialed(lane, std::move(welcome));
  })};
}

void Connection::OnDialed(const std::shared_ptr<Lane>& lane, absl::StatusOr<v1::Welcome> welcome) {
  std::shared_ptr<Link> link;
  {
    MutexLock lock(mutex_);
    dialing_since_.reset();
    if (!refusal_.ok()) return lane->Cancel();
    if (welcome.ok()) {
      link = link_ =
          std::make_shared<Link>(Link::Options{.chunk_bytes = options_.chunk_bytes, .seal = true},
                                 std::make_shared<Handler>(*this, epoch_));
      link->AddLane(lane);
      OnWelcome(*welcome);
    } else if (IsRefusal(welcome.status())) {
      refusal_ = Annotate(welcome.status(), "server ", address());
      FailWhere([](const Outstanding&) { return true; }, refusal_);
    } else {
      RedialLater(absl::IsCancelled(welcome.status()) ? Unavailable("it does not answer")
                                                      : welcome.status());
    }
    changed_.NotifyAll();
  }
  Flush();
}

void Connection::OnWelcome(const v1::Welcome& welcome) {
  if (welcome_ && !welcome.known()) {
    const bool restarted = welcome.instance() != welcome_->instance();
    const std::string what = Cat(
        "server ", address(), restarted ? " restarted" : " gave up on this client after a silence");
    // A trainer does not get this far after a restart: the server turns it away.
    if (trained_ && (!restarted || welcome.checkpoint_folder() == 0)) {
      reset_ = restarted ? DataLoss(what, " empty, so what this client declared is lost")
                         : Aborted(what, "; connect anew, and resume");
      FailWhere([](const Outstanding& call) { return call.training; }, reset_);
    }
    auto in_doubt = [](const Outstanding& call) {
      const v1::Request& request = call.head.request();
      return call.ever_sent && !request.has_get() && !request.has_follow() && !request.has_list();
    };
    FailWhere(
        [&](const Outstanding& call) { return restarted && call.head.request().has_follow(); },
        Aborted(what, ", and its versions begin again; follow once more"));
    FailWhere(in_doubt, Aborted(what, " during the call, which may or may not have applied"));
  }
  welcome_ = welcome;
  backoff_ = absl::ZeroDuration();
  last_error_ = absl::OkStatus();
  server_stopping_ = false;
}

void Connection::RedialLater(const absl::Status& why) {
  last_error_ = why;
  timer_.Schedule(After(backoff_), [this] { Dial(); });
  backoff_ = std::clamp(backoff_ * 2, kFirstBackoff, kLongestBackoff);
}

void Connection::OpenBulkLanes() {
  if (link_ == nullptr || dialed_.size() > 1 || !refusal_.ok()) return;
  v1::Hello hello = NewHello();
  hello.set_bulk(true);
  if (options_.shared_memory) hello.set_host(SharedSegment::HostId());
  const int lanes =
      options_.connections != 0 ? options_.connections : DefaultBulkLanes(options_, CoreCount());
  // A lane that cannot open only leaves more work to the others.
  auto attach = [link = link_, chunk_bytes = options_.chunk_bytes](
                    const std::shared_ptr<Lane>& lane, const absl::StatusOr<v1::Welcome>& welcome) {
    if (welcome.ok()) AttachBulkLane(link, lane, *welcome, chunk_bytes);
  };
  for (int i = 0; i < lanes; ++i) {
    dialer_.AddThread();
    dialed_.push_back(dialer_.Dial(address(), hello, attach));
  }
}

void Connection::OnClosed(const absl::Status& why) {
  MutexLock lock(mutex_);
  last_heard_ = Clock::now() - absl::ToChronoNanoseconds(Silence());
  link_ = nullptr;
  for (const std::weak_ptr<Lane>& weak : std::exchange(dialed_, {})) {
    if (const std::shared_ptr<Lane> lane = weak.lock()) lane->Cancel();
  }
  queued_.clear();
  sent_calls_ = sent_bytes_ = 0;
  for (const auto& [id, call] : calls_) {
    if (call->inbox != nullptr) std::exchange(call->inbox, nullptr)->Close();
    call->sent = false;
    call->message = 0;
    queued_.push_back(id);
  }
  RedialLater(why);
  changed_.NotifyAll();
}

void Connection::Tick(Deadline due) {
  std::shared_ptr<Link> silent;
  {
    MutexLock lock(mutex_);
    if (!refusal_.ok()) return;
    const absl::Duration patience =
        welcome_ ? absl::Milliseconds(welcome_->heartbeat_timeout_ms()) : absl::Milliseconds(400);
    const absl::Duration period =
        std::clamp(std::min(patience, options_.timeout) / 4, kFirstBackoff, absl::Seconds(1));
    // If this process was stopped, the server only seems silent.
    if (Since(due) < period) {
      if (link_ != nullptr && Silence() > patience) silent = link_;
      if (dialing_since_ && Since(*dialing_since_) > kDialTimeout) {
        if (const std::shared_ptr<Lane> lane = dialed_[0].lock()) lane->Cancel();
      }
      if (Silence() > options_.timeout) {
        FailWhere([&](const Outstanding& call) { return Since(call.began) > options_.timeout; },
                  Unavailable("lost ", DescribeLocked()));
      }
    }
    SendHeartbeat();
    const Deadline next = After(period);
    timer_.Schedule(next, [this, next] { Tick(next); });
  }
  if (silent != nullptr) silent->Close(Unavailable("it fell silent"));
  Flush();
}

absl::Duration Connection::Silence() const {
  return link_ != nullptr ? link_->silence() : Since(last_heard_);
}

std::string Connection::DescribeLocked() const {
  return Cat("server ", address(), " (last heard ", FormatSeconds(Silence()), " ago",
             last_error_.ok() ? "" : "; ", last_error_.message(), ")");
}

}  // namespace sluice
