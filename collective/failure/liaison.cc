#include "collective/failure/liaison.h"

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

pollfd EventsOf(const Line& line) {
  return {line.fd(), static_cast<short>(POLLIN | (line.has_backlog() ? POLLOUT : 0)), 0};
}

// Notices that this process was itself stopped or starved, when others' silence proves nothing.
class PauseDetector {
 public:
  bool Paused(Clock::time_point now, const Rhythm& rhythm) {
    return now - std::exchange(last_, now) > std::max(rhythm.dead / 2, 4 * rhythm.beat);
  }

 private:
  Clock::time_point last_ = Clock::now();
};

class JudgeHost final : public Liaison {
 public:
  JudgeHost(Listener listener, uint64_t secret, int world, Rhythm rhythm)
      : listener_(std::move(listener)),
        secret_(secret),
        rhythm_(rhythm),
        judge_(world, rhythm, Clock::now()),
        seated_(world) {
    seated_[0] = true;
  }

  v1::Ruling Exchange(const v1::Pulse& pulse, bool /*urgent*/) override {
    const Clock::time_point now = Clock::now();
    if (pause_.Paused(now, rhythm_)) judge_.Excuse(now);
    Accept();
    peers_.remove_if([&](Peer& peer) { return !Listen(peer, now); });
    judge_.Hear(pulse, now);
    v1::Ruling ruling = judge_.Rule(now);
    ruling.set_leaving(pulse.leaving() && ruling.all_finished() >= pulse.started());

    const bool beat = now >= next_beat_;
    if (beat) next_beat_ = now + rhythm_.beat;
    const std::string bytes = ruling.SerializeAsString();
    for (Peer& peer : peers_) {
      peer.line.Flush();
      if (peer.rank < 0 || !(IsNews(ruling, peer) || (beat && !peer.line.has_backlog()))) continue;
      peer.line.Send(bytes);
      peer.told = ruling;
    }
    return ruling;
  }

  Deadline Prepare(std::vector<pollfd>& events) const override {
    events.push_back({listener_.socket.get(), POLLIN, 0});
    for (const Peer& peer : peers_) events.push_back(EventsOf(peer.line));
    return std::min(next_beat_, judge_.due());
  }

 private:
  struct Peer {
    Line line;
    int rank = -1;  // Until it shows the secret.
    v1::Ruling told;
  };

  void Accept() {
    if (std::find(seated_.begin(), seated_.end(), false) == seated_.end()) listener_ = Listener();
    while (listener_.socket.get() >= 0) {
      Descriptor socket(
          accept4(listener_.socket.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
      if (socket.get() < 0) return;
      // Connections from elsewhere must not use up the descriptors.
      if (peers_.size() > seated_.size() + 64) {
        peers_.erase(
            std::find_if(peers_.begin(), peers_.end(), [](const Peer& p) { return p.rank < 0; }));
      }
      peers_.push_back({Line(std::move(socket))});
    }
  }

  // Returns whether the peer stays.
  bool Listen(Peer& peer, Clock::time_point now) {
    std::vector<std::string> messages;
    bool open = peer.line.Receive(messages);
    for (const std::string& message : messages) {
      v1::Pulse pulse;
      if (!pulse.ParseFromString(message) || !Admit(peer, pulse)) {
        open = false;
        break;
      }
      judge_.Hear(std::move(pulse), now);
    }
    if (!open && peer.rank >= 0) judge_.Drop(peer.rank);
    return open;
  }

  bool Admit(Peer& peer, const v1::Pulse& pulse) {
    if (pulse.secret() != secret_ || pulse.rank() < 0 || pulse.rank() >= seated_.size()) {
      return false;
    }
    if (peer.rank < 0 && !seated_[pulse.rank()]) {
      peer.rank = pulse.rank();
      seated_[peer.rank] = true;
    }
    return peer.rank == pulse.rank();
  }

  bool IsNews(const v1::Ruling& ruling, const Peer& peer) const {
    const v1::Pulse& pulse = judge_.pulse(peer.rank);
    const auto nearer = [](uint64_t told, uint64_t awaited, uint64_t now) {
      return told < std::min(awaited, now);
    };
    return ruling.has_verdict() || ruling.leaving() ||
           nearer(peer.told.all_started(), pulse.awaits_started(), ruling.all_started()) ||
           nearer(peer.told.all_finished(), pulse.awaits_finished(), ruling.all_finished());
  }

  Listener listener_;
  const uint64_t secret_;
  const Rhythm rhythm_;
  Judge judge_;
  std::vector<bool> seated_;
  std::list<Peer> peers_;
  PauseDetector pause_;
  Deadline next_beat_;
};

// When the judge is the one that is lost, each rank reaches that verdict by itself.
class JudgeCaller final : public Liaison {
 public:
  JudgeCaller(Line line, v1::Invitation invitation, Rhythm rhythm)
      : line_(std::move(line)), invitation_(std::move(invitation)), rhythm_(rhythm) {}

  v1::Ruling Exchange(const v1::Pulse& pulse, bool urgent) override {
    const Clock::time_point now = Clock::now();
    if (pause_.Paused(now, rhythm_)) heard_ = now;
    const bool beat = now >= next_beat_;
    if (beat) next_beat_ = now + rhythm_.beat;
    if (pulse.has_trouble()) patience_ends_ = std::min(patience_ends_, now + kPatience);
    line_.Flush();
    if (urgent || (beat && !line_.has_backlog())) Send(pulse);

    const bool open = Listen(now);
    if (ruling_.has_verdict()) return ruling_;
    if (std::optional<v1::Verdict> verdict = DecideAlone(pulse, open, now)) {
      // A judge that wakes up again learns that the ring went on without it.
      v1::Pulse last = pulse;
      *last.mutable_trouble() = *ruling_.mutable_verdict() = *verdict;
      Send(last);
    }
    return ruling_;
  }

  Deadline Prepare(std::vector<pollfd>& events) const override {
    if (!ruling_.leaving()) events.push_back(EventsOf(line_));
    return next_beat_;
  }

 private:
  // How long a rank in trouble waits for a verdict.
  static constexpr std::chrono::seconds kPatience{3};

  void Send(v1::Pulse pulse) {
    if (ruling_.leaving()) return;
    pulse.set_secret(invitation_.secret());
    line_.Send(pulse.SerializeAsString());
  }

  bool Listen(Clock::time_point now) {
    std::vector<std::string> messages;
    const bool open = line_.Receive(messages);
    for (const std::string& message : messages) {
      if (!ruling_.ParseFromString(message)) return false;
      heard_ = now;
      answered_ = true;
    }
    return open;
  }

  std::optional<v1::Verdict> DecideAlone(const v1::Pulse& pulse, bool open,
                                         Clock::time_point now) const {
    if (ruling_.leaving()) {
      if (pulse.started() > ruling_.all_finished()) return LeftEarly(0, ruling_.all_finished());
      return pulse.has_trouble() ? std::optional(pulse.trouble()) : std::nullopt;
    }
    const bool impatient = now >= patience_ends_;
    const bool silent = now - heard_ > (impatient ? rhythm_.suspect : rhythm_.dead);
    if (open && !silent) return impatient ? std::optional(pulse.trouble()) : std::nullopt;
    if (!answered_) {
      return MakeVerdict(
          Aborted("rank 0 does not answer at ", invitation_.host(), " port ", invitation_.port(),
                  "; if it is alive, check firewalls, or set "
                  "its interface to one that rank ",
                  pulse.rank(), " can reach"),
          {0});
    }
    if (!open) return MakeVerdict(Aborted("rank 0 has died (its connection closed)"), {0});
    return MakeVerdict(Aborted("rank 0 is frozen or cut off (silent for ",
                               FormatSeconds(absl::FromChrono(now - heard_)), ")"),
                       {0});
  }

  Line line_;
  const v1::Invitation invitation_;
  const Rhythm rhythm_;
  v1::Ruling ruling_;
  bool answered_ = false;
  Clock::time_point heard_ = Clock::now();
  PauseDetector pause_;
  Deadline next_beat_;
  Deadline patience_ends_ = Deadline::max();
};

}  // namespace

std::unique_ptr<Liaison> HostJudge(Listener listener, uint64_t secret, int world, Rhythm rhythm) {
  return std::make_unique<JudgeHost>(std::move(listener), secret, world, rhythm);
}

absl::StatusOr<std::unique_ptr<Liaison>> DialJudge(const v1::Invitation& invitation,
                                                   Rhythm rhythm) {
  absl::StatusOr<Line> line = Line::Dial(invitation.host(), invitation.port());
  if (!line.ok()) return Annotate(line.status(), "rank 0 has died, or needs another interface");
  return std::make_unique<JudgeCaller>(*std::move(line), invitation, rhythm);
}

}  // namespace sluice::collective
