#include "collective/failure/heartbeat_transport.h"

#include <sys/socket.h>

#include <algorithm>
#include <list>
#include <optional>
#include <string>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice::collective {
namespace {

pollfd EventsOf(const MessageSocket& socket) {
  return {socket.fd(), static_cast<short>(POLLIN | (socket.has_backlog() ? POLLOUT : 0)), 0};
}

// Notices that this process was itself stopped or starved. The other ranks' silence during such a
// pause proves nothing.
class PauseDetector {
 public:
  bool Paused(Clock::time_point now, const HeartbeatConfig& config) {
    return now - std::exchange(last_, now) > std::max(config.timeout / 2, 4 * config.interval);
  }

 private:
  Clock::time_point last_ = Clock::now();
};

class HeartbeatServer final : public HeartbeatTransport {
 public:
  HeartbeatServer(ListeningSocket listener, uint64_t secret, int world, HeartbeatConfig config)
      : listener_(std::move(listener)),
        secret_(secret),
        config_(config),
        detector_(world, config, Clock::now()),
        connected_(world) {
    connected_[0] = true;
  }

  RingStatus Exchange(const Heartbeat& heartbeat, bool /*urgent*/) override {
    const Clock::time_point now = Clock::now();
    if (pause_.Paused(now, config_)) detector_.ForgiveSilence(now);
    Accept();
    peers_.remove_if([&](Peer& peer) { return !ReceiveFrom(peer, now); });
    detector_.OnHeartbeat(heartbeat, now);
    RingStatus ring_status = detector_.Evaluate(now);
    ring_status.set_leaving(heartbeat.leaving() &&
                            ring_status.all_finished() >= heartbeat.started());

    const bool heartbeat_due = now >= next_heartbeat_;
    if (heartbeat_due) next_heartbeat_ = now + config_.interval;
    const std::string bytes = ring_status.SerializeAsString();
    for (Peer& peer : peers_) {
      peer.socket.Flush();
      if (peer.rank < 0 ||
          !(IsAwaited(ring_status, peer) || (heartbeat_due && !peer.socket.has_backlog())))
        continue;
      peer.socket.Send(bytes);
      peer.sent = ring_status;
    }
    return ring_status;
  }

  Deadline Prepare(std::vector<pollfd>& events) const override {
    events.push_back({listener_.socket.get(), POLLIN, 0});
    for (const Peer& peer : peers_) events.push_back(EventsOf(peer.socket));
    return std::min(next_heartbeat_, detector_.due());
  }

 private:
  struct Peer {
    MessageSocket socket;
    // This is -1 until the peer has shown the secret.
    int rank = -1;
    RingStatus sent;
  };

  void Accept() {
    if (std::find(connected_.begin(), connected_.end(), false) == connected_.end())
      listener_ = ListeningSocket();
    while (listener_.socket.get() >= 0) {
      Descriptor socket(
          accept4(listener_.socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (socket.get() < 0) return;
      // Connections that never show the secret must not use up the descriptors, so the oldest is
      // closed.
      if (peers_.size() > connected_.size() + 64) {
        peers_.erase(
            std::find_if(peers_.begin(), peers_.end(), [](const Peer& p) { return p.rank < 0; }));
      }
      peers_.push_back({MessageSocket(std::move(socket))});
    }
  }

  // Passes the peer's heartbeats to the detector. Returns false if its connection should be
  // dropped.
  bool ReceiveFrom(Peer& peer, Clock::time_point now) {
    std::vector<std::string> messages;
    bool open = peer.socket.Receive(messages);
    for (const std::string& message : messages) {
      Heartbeat heartbeat;
      if (!heartbeat.ParseFromString(message) || !Admit(peer, heartbeat)) {
        open = false;
        break;
      }
      detector_.OnHeartbeat(std::move(heartbeat), now);
    }
    if (!open && peer.rank >= 0) detector_.OnDisconnect(peer.rank);
    return open;
  }

  bool Admit(Peer& peer, const Heartbeat& heartbeat) {
    if (heartbeat.secret() != secret_ || heartbeat.rank() < 0 ||
        heartbeat.rank() >= connected_.size()) {
      return false;
    }
    if (peer.rank < 0 && !connected_[heartbeat.rank()]) {
      peer.rank = heartbeat.rank();
      connected_[peer.rank] = true;
    }
    return peer.rank == heartbeat.rank();
  }

  // Whether `peer` is waiting for something that `ring_status` would tell it.
  bool IsAwaited(const RingStatus& ring_status, const Peer& peer) const {
    const Heartbeat& heartbeat = detector_.heartbeat(peer.rank);
    const auto nearer = [](uint64_t sent, uint64_t awaited, uint64_t now) {
      return sent < std::min(awaited, now);
    };
    return ring_status.has_verdict() || ring_status.leaving() ||
           nearer(peer.sent.all_started(), heartbeat.awaits_started(), ring_status.all_started()) ||
           nearer(peer.sent.all_finished(), heartbeat.awaits_finished(),
                  ring_status.all_finished());
  }

  ListeningSocket listener_;
  const uint64_t secret_;
  const HeartbeatConfig config_;
  FailureDetector detector_;
  std::vector<bool> connected_;
  std::list<Peer> peers_;
  PauseDetector pause_;
  Deadline next_heartbeat_;
};

// The end of a rank other than 0. If rank 0 itself is lost, no detector is left to say so, and each
// rank concludes that by itself.
class HeartbeatClient final : public HeartbeatTransport {
 public:
  HeartbeatClient(MessageSocket socket, BootstrapInfo bootstrap, HeartbeatConfig config)
      : socket_(std::move(socket)), bootstrap_(std::move(bootstrap)), config_(config) {}

  RingStatus Exchange(const Heartbeat& heartbeat, bool urgent) override {
    const Clock::time_point now = Clock::now();
    if (pause_.Paused(now, config_)) heard_ = now;
    const bool heartbeat_due = now >= next_heartbeat_;
    if (heartbeat_due) next_heartbeat_ = now + config_.interval;
    if (heartbeat.has_trouble()) reply_deadline_ = std::min(reply_deadline_, now + kReplyTimeout);
    socket_.Flush();
    if (urgent || (heartbeat_due && !socket_.has_backlog())) Send(heartbeat);

    const bool open = Receive(now);
    if (ring_status_.has_verdict()) return ring_status_;
    if (std::optional<RingFailure> failure = DetectFailureAlone(heartbeat, open, now)) {
      // If rank 0 was only frozen, this tells it on waking that the ring went on without it.
      Heartbeat last = heartbeat;
      *last.mutable_trouble() = *ring_status_.mutable_verdict() = *failure;
      Send(last);
    }
    return ring_status_;
  }

  Deadline Prepare(std::vector<pollfd>& events) const override {
    if (!ring_status_.leaving()) events.push_back(EventsOf(socket_));
    return next_heartbeat_;
  }

 private:
  // How long a rank that has reported an error waits for rank 0 to name the cause.
  static constexpr std::chrono::seconds kReplyTimeout{3};

  void Send(Heartbeat heartbeat) {
    if (ring_status_.leaving()) return;
    heartbeat.set_secret(bootstrap_.secret());
    socket_.Send(heartbeat.SerializeAsString());
  }

  bool Receive(Clock::time_point now) {
    std::vector<std::string> messages;
    const bool open = socket_.Receive(messages);
    for (const std::string& message : messages) {
      if (!ring_status_.ParseFromString(message)) return false;
      heard_ = now;
      answered_ = true;
    }
    return open;
  }

  std::optional<RingFailure> DetectFailureAlone(const Heartbeat& heartbeat, bool open,
                                                Clock::time_point now) const {
    if (ring_status_.leaving()) {
      if (heartbeat.started() > ring_status_.all_finished())
        return LeftEarly(0, ring_status_.all_finished());
      return heartbeat.has_trouble() ? std::optional(heartbeat.trouble()) : std::nullopt;
    }
    const bool overdue = now >= reply_deadline_;
    const bool silent = now - heard_ > (overdue ? config_.suspect_after : config_.timeout);
    if (open && !silent) return overdue ? std::optional(heartbeat.trouble()) : std::nullopt;
    if (!answered_) {
      return MakeFailure(
          Aborted("rank 0 does not answer at ", bootstrap_.host(), " port ", bootstrap_.port(),
                  "; if it is alive, check firewalls, or set "
                  "its interface to one that rank ",
                  heartbeat.rank(), " can reach"),
          {0});
    }
    if (!open) return MakeFailure(Aborted("rank 0 has died (its connection closed)"), {0});
    return MakeFailure(Aborted("rank 0 is frozen or cut off (silent for ",
                               FormatSeconds(absl::FromChrono(now - heard_)), ")"),
                       {0});
  }

  MessageSocket socket_;
  const BootstrapInfo bootstrap_;
  const HeartbeatConfig config_;
  RingStatus ring_status_;
  bool answered_ = false;
  Clock::time_point heard_ = Clock::now();
  PauseDetector pause_;
  Deadline next_heartbeat_;
  Deadline reply_deadline_ = Deadline::max();
};

}  // namespace

std::unique_ptr<HeartbeatTransport> NewHeartbeatServer(ListeningSocket listener, uint64_t secret,
                                                       int world, HeartbeatConfig config) {
  return std::make_unique<HeartbeatServer>(std::move(listener), secret, world, config);
}

absl::StatusOr<std::unique_ptr<HeartbeatTransport>> ConnectHeartbeatClient(
    const BootstrapInfo& bootstrap, HeartbeatConfig config) {
  absl::StatusOr<MessageSocket> socket = MessageSocket::Dial(bootstrap.host(), bootstrap.port());
  if (!socket.ok()) return Annotate(socket.status(), "rank 0 has died, or needs another interface");
  return std::make_unique<HeartbeatClient>(*std::move(socket), bootstrap, config);
}

}  // namespace sluice::collective
