#include "transport/reconnector.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "transport/link.h"
#include "transport/messages/version.h"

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

}  // namespace

// Passes on what one link reports, with that link's epoch.
class Reconnector::LinkHandler final : public Link::Handler {
 public:
  LinkHandler(Reconnector& owner, uint64_t epoch)
      : owner_(owner), alive_(owner.owner_.lock()), epoch_(epoch) {}

  std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) override {
    return owner_.listener_.OnFrame(epoch_, frame);
  }
  void OnSendFailed(uint64_t message, const absl::Status& why) override {
    owner_.listener_.OnSendFailed(epoch_, message, why);
  }
  void OnClosed(const absl::Status& why) override { owner_.OnClosed(why); }

 private:
  Reconnector& owner_;
  const std::shared_ptr<void> alive_;
  const uint64_t epoch_;
};

std::string Reconnector::address() const {
  MutexLock lock(address_mutex_);
  return address_;
}

void Reconnector::Start(const std::shared_ptr<void>& owner) {
  owner_ = owner;
  Dial();
  timer_.Schedule(Clock::now(), [this, owner] { CheckLiveness(Clock::now()); });
}

void Reconnector::Redirect(const std::string& address) {
  std::shared_ptr<Link> left;
  {
    MutexLock lock(mutex_);
    bool moves = false;
    {
      MutexLock addressing(address_mutex_);
      moves = std::exchange(address_, address) != address;
    }
    backoff_ = absl::ZeroDuration();
    if (link_ == nullptr && !dialing_since_) return RedialLater(last_error_);
    if (!moves) return;
    left = link_;
    CancelLanes();
  }
  if (left != nullptr) left->Close(Unavailable("another server has taken its place"));
}

absl::StatusOr<v1::Welcome> Reconnector::AwaitWelcome(Deadline deadline) {
  MutexLock lock(mutex_);
  while (!welcome_ && stopped_.ok() && changed_.WaitUntil(mutex_, deadline)) {
  }
  if (welcome_) return *welcome_;
  RETURN_IF_ERROR(stopped_);
  return Unavailable("cannot reach server ", address(), " in ", FormatSeconds(options_.timeout),
                     ": ", last_error_.ok() ? "it does not answer" : last_error_.message());
}

void Reconnector::OpenChannels(uint64_t epoch) {
  MutexLock lock(mutex_);
  if (epoch != hello_.epoch() || link_ == nullptr || lanes_.size() != 1 || !stopped_.ok()) return;
  v1::Hello hello = hello_;
  RequestChannel(options_.channel, hello);
  auto on_dialed = [link = link_, options = options_.channel, &dialer = dialer_](
                       const std::shared_ptr<ClientLane>& lane,
                       const absl::StatusOr<v1::Welcome>& welcome) {
    // A lane that cannot open only leaves more work to the others.
    if (!welcome.ok()) return;
    AcceptChannel(lane, *welcome, options,
                  [link, &dialer](const absl::StatusOr<std::shared_ptr<Channel>>& channel) {
                    if (!channel.ok()) return link->Close(channel.status());
                    dialer.AddThreadsFor(**channel);
                    link->AddChannel(*channel);
                  });
  };
  for (int i = 0; i < options_.channels; ++i) {
    lanes_.push_back(dialer_.Dial(address(), hello, on_dialed));
  }
}

std::string Reconnector::Describe() const {
  MutexLock lock(mutex_);
  return DescribeLocked();
}

void Reconnector::StopDialing() {
  MutexLock lock(mutex_);
  stopped_ = Cancelled("the client was closed");
}

void Reconnector::Close(Deadline deadline) {
  std::shared_ptr<Link> link;
  {
    MutexLock lock(mutex_);
    while (link_ != nullptr && changed_.WaitUntil(mutex_, deadline)) {
    }
    link = link_;
    CancelLanes();
  }
  if (link != nullptr) link->Close(absl::OkStatus());
}

void Reconnector::Dial() {
  MutexLock lock(mutex_);
  if (!stopped_.ok() || link_ != nullptr || dialing_since_ || address().empty()) return;
  v1::Hello hello;
  hello.set_epoch(hello_.epoch() + 1);
  hello.set_chunk_bytes(options_.channel.chunk_bytes);
  hello.set_fits_chunks(options_.fits_chunks);
  listener_.OnDialing(hello);
  hello_ = hello;
  hello_.clear_unfinished();
  dialing_since_ = Clock::now();
  lanes_ = {dialer_.Dial(address(), std::move(hello),
                         [this, alive = owner_.lock()](const auto& lane, auto welcome) {
                           OnDialed(lane, std::move(welcome));
                         })};
}

void Reconnector::OnDialed(const std::shared_ptr<Lane>& lane, absl::StatusOr<v1::Welcome> welcome) {
  std::shared_ptr<Link> link;
  {
    MutexLock lock(mutex_);
    dialing_since_.reset();
    if (!stopped_.ok()) return lane->Cancel();
    if (welcome.ok()) {
      link_ = std::make_shared<Link>(
          Link::Options{
              .chunk_bytes = options_.channel.chunk_bytes,
              .seal = true,
              .fits_chunks = options_.fits_chunks && Version::Of(*welcome).Has(kChunkSizes)},
          std::make_shared<LinkHandler>(*this, hello_.epoch()));
      backoff_ = absl::ZeroDuration();
      last_error_ = absl::OkStatus();
      listener_.OnConnected(link_, *welcome);
      welcome_ = *std::move(welcome);
    } else if (IsRefusal(welcome.status())) {
      stopped_ = Annotate(welcome.status(), "server ", address());
      listener_.OnRefused(stopped_);
    } else {
      RedialLater(absl::IsCancelled(welcome.status()) ? Unavailable("it does not answer")
                                                      : welcome.status());
    }
    link = link_;
    changed_.NotifyAll();
  }
  // Only now, so that the listener knows of the link before any of its frames.
  if (link != nullptr) link->Start(lane);
  listener_.Flush();
}

void Reconnector::OnClosed(const absl::Status& why) {
  MutexLock lock(mutex_);
  last_heard_ = Clock::now() - absl::ToChronoNanoseconds(Silence());
  link_ = nullptr;
  CancelLanes();
  listener_.OnDisconnected();
  RedialLater(why);
  changed_.NotifyAll();
}

void Reconnector::RedialLater(const absl::Status& why) {
  last_error_ = why;
  timer_.Cancel(redial_);
  redial_ = timer_.Schedule(After(backoff_), [this, alive = owner_.lock()] { Dial(); });
  backoff_ = std::clamp(backoff_ * 2, kFirstBackoff, kLongestBackoff);
}

void Reconnector::CancelLanes() {
  for (const std::weak_ptr<Lane>& weak : std::exchange(lanes_, {})) {
    if (const std::shared_ptr<Lane> lane = weak.lock()) lane->Cancel();
  }
}

void Reconnector::CheckLiveness(Deadline due) {
  std::shared_ptr<Link> silent;
  {
    MutexLock lock(mutex_);
    if (!stopped_.ok()) return;
    const absl::Duration heartbeat_timeout =
        welcome_ ? absl::Milliseconds(welcome_->heartbeat_timeout_ms()) : absl::Milliseconds(400);
    const absl::Duration period =
        std::clamp(std::min(heartbeat_timeout, options_.timeout) / 4, kFirstBackoff,
                   std::max(kFirstBackoff, options_.heartbeat_period));
    // A late check means that this process was stopped, and then the server only seems silent.
    if (Since(due) < period) {
      if (link_ != nullptr && link_->silence() > std::min(heartbeat_timeout, options_.patience))
        silent = link_;
      if (dialing_since_ && Since(*dialing_since_) > std::min(kDialTimeout, 2 * options_.patience))
        CancelLanes();
      if (Silence() > options_.timeout) listener_.OnLost(Unavailable("lost ", DescribeLocked()));
    }
    listener_.OnHeartbeatDue();
    const Deadline next = After(period);
    timer_.Schedule(next, [this, next, alive = owner_.lock()] { CheckLiveness(next); });
  }
  if (silent != nullptr) silent->Close(Unavailable("it fell silent"));
  listener_.Flush();
}

absl::Duration Reconnector::Silence() const {
  return link_ != nullptr ? link_->silence() : Since(last_heard_);
}

std::string Reconnector::DescribeLocked() const {
  if (address().empty()) return "a server to take some shards over";
  return Cat("server ", address(), " (last heard ", FormatSeconds(Silence()), " ago",
             last_error_.ok() ? "" : "; ", last_error_.message(), ")");
}

}  // namespace sluice
