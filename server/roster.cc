#include "server/roster.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

Roster::Roster(const ServerOptions& options) : mode_(options.mode), expected_(options.trainers) {
  for (int rank = 0; rank < expected_; ++rank) trainers_[rank];
  if (expected_ > 0) active_at_[0] = expected_;
}

absl::StatusOr<Roster::Trainer*> Roster::Admit(const Caller& caller, bool& replaced) {
  if (caller.rank < 0) return FailedPrecondition("this client has no rank, so it cannot train");
  if (caller.rank >= (mode_ == Mode::kSync ? expected_ : kMaxTrainers)) {
    return InvalidArgument("rank ", caller.rank, " is too high for a job of ", expected_,
                           " trainers; ranks count from 0, and --trainers sets their number");
  }
  const auto [entry, added] = trainers_.try_emplace(caller.rank);
  Trainer& trainer = entry->second;
  std::vector<uint64_t>& earlier = trainer.earlier_clients;
  if (std::find(earlier.begin(), earlier.end(), caller.client) != earlier.end()) {
    return PermissionDenied("a newer process has joined as trainer ", caller.rank,
                            ", so this one is shut out; give each trainer its own rank");
  }
  // Its last push may have reached only some of the servers, which would stay a step apart for
  // good.
  if (mode_ == Mode::kSync && caller.server_count > 1 && trainer.client != caller.client &&
      trainer.steps > 0 && !trainer.finished) {
    return PermissionDenied(
        "another process took ", trainer.steps, " steps as trainer ", caller.rank,
        ", and cannot be replaced in a synchronous job; restart the servers too");
  }
  replaced = trainer.client != caller.client;
  if (replaced && trainer.client != 0) earlier.push_back(trainer.client);
  const bool returns = trainer.left || (replaced && trainer.finished && mode_ != Mode::kSync);
  if (added || returns) {
    finished_ -= trainer.finished;
    trainer.left = trainer.finished = false;
    trainer.steps = std::max(trainer.steps, slowest());
    ++active_at_[trainer.steps];
  }
  trainer.client = caller.client;
  trainer.present = caller.client != 0;
  trainer.closed = false;
  trainer.seen = true;
  trainer.last_heard = Clock::now();
  return &trainer;
}

Roster::Trainer* Roster::FindClient(uint64_t client) {
  for (auto& [rank, trainer] : trainers_) {
    if (trainer.client == client) return &trainer;
  }
  return nullptr;
}

void Roster::EndStep(Trainer& trainer) {
  trainer.held_up += WaitedForAlone(trainer);
  ++active_at_[trainer.steps + 1];
  Deactivate(trainer);
  fastest_ = std::max(fastest_, ++trainer.steps);
}

void Roster::Finish(Trainer& trainer) {
  if (trainer.finished) return;
  Deactivate(trainer);
  trainer.finished = true;
  ++finished_;
}

void Roster::Leave(Trainer& trainer) {
  if (!trainer.active()) return;
  Deactivate(trainer);
  trainer.left = true;
}

bool Roster::AnyPresent(absl::Duration patience) const {
  return std::any_of(trainers_.begin(), trainers_.end(), [&](const auto& entry) {
    const Trainer& trainer = entry.second;
    return trainer.present ||
           (trainer.client != 0 && !trainer.closed && Since(trainer.last_heard) < patience);
  });
}

std::string Roster::Name(bool slowest_only) const {
  constexpr int kMostNamed = 8;
  std::string names;
  int count = 0;
  for (const auto& [rank, trainer] : trainers_) {
    if (!trainer.active() || (slowest_only && trainer.steps != slowest())) continue;
    if (++count > kMostNamed) continue;
    names += Cat(count > 1 ? ", " : "", "trainer ", rank, " (",
                 trainer.seen ? Cat("last heard ", FormatSeconds(Since(trainer.last_heard)), " ago")
                              : "never connected",
                 ")");
  }
  return count > kMostNamed ? Cat(names, " and ", count - kMostNamed, " more") : names;
}

void Roster::Report(v1::ServerStatus& status) const {
  using Reported = v1::ServerStatus::Trainer;
  const bool someone_waits = std::any_of(trainers_.begin(), trainers_.end(), [](const auto& entry) {
    return entry.second.waiting_since.has_value();
  });
  for (const auto& [rank, trainer] : trainers_) {
    Reported& reported = *status.add_trainers();
    reported.set_rank(rank);
    reported.set_steps(trainer.steps);
    if (trainer.finished) {
      reported.set_state(Reported::FINISHED);
    } else if (trainer.left || (trainer.client != 0 && !trainer.present)) {
      reported.set_state(Reported::LOST);
    } else if (trainer.seen) {
      reported.set_state(trainer.waiting_since ? Reported::WAITING : Reported::WORKING);
    }
    if (trainer.seen) reported.set_silent_ms(absl::ToInt64Milliseconds(Since(trainer.last_heard)));
    reported.set_holding_up(someone_waits && trainer.active() && trainer.steps == slowest());
    const absl::Duration current =
        trainer.waiting_since ? Since(*trainer.waiting_since) : absl::ZeroDuration();
    reported.set_waited_ms(absl::ToInt64Milliseconds(trainer.waited + current));
    reported.set_held_up_ms(absl::ToInt64Milliseconds(trainer.held_up));
  }
}

absl::Duration Roster::WaitedForAlone(const Trainer& trainer) const {
  if (trainer.steps != slowest() || active_at_.begin()->second > 1) return absl::ZeroDuration();
  std::optional<Clock::time_point> latest;
  for (const auto& [rank, other] : trainers_) latest = std::max(latest, other.waiting_since);
  return latest ? Since(*latest) : absl::ZeroDuration();
}

void Roster::Deactivate(const Trainer& trainer) {
  if (--active_at_[trainer.steps] == 0) active_at_.erase(trainer.steps);
}

}  // namespace sluice
