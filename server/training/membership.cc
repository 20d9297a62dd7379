#include "server/training/membership.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

bool Membership::Trainer::SkipsReplayed(bool ends_step) {
  if (replay_steps > 0) {
    replay_steps -= ends_step;
    return true;
  }
  replay_pushes = ends_step ? 0 : replay_pushes;
  if (replay_pushes == 0) return false;
  --replay_pushes;
  return true;
}

Membership::Membership(const ServerOptions& options)
    : mode_(options.mode), expected_(options.trainers) {
  for (int rank = 0; rank < expected_; ++rank) trainers_[rank];
  if (expected_ > 0) active_at_[0] = expected_;
}

absl::StatusOr<Membership::Trainer*> Membership::Admit(const Caller& caller, bool& replaced) {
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
  replaced = trainer.client != caller.client;
  if (replaced && trainer.client != 0) earlier.push_back(trainer.client);
  const bool returns = trainer.left || (replaced && trainer.finished && mode_ != Mode::kSync);
  if (added || returns) {
    finished_ -= trainer.finished;
    trainer.left = trainer.finished = false;
    trainer.steps = std::max(trainer.steps, slowest());
    ++active_at_[trainer.steps];
  }
  if (replaced) trainer.replay_steps = trainer.replay_pushes = 0;
  trainer.awaited = false;
  trainer.client = caller.client;
  trainer.present = caller.client != 0;
  trainer.closed = false;
  trainer.seen = true;
  trainer.last_heard = Clock::now();
  return &trainer;
}

Membership::Trainer* Membership::FindClient(uint64_t client) {
  for (auto& [rank, trainer] : trainers_) {
    if (trainer.client == client) return &trainer;
  }
  return nullptr;
}

void Membership::EndStep(Trainer& trainer, const std::string& position) {
  trainer.previous_position = std::exchange(trainer.work.position, position);
  ++trainer.work.steps;
  trainer.work.open_pushes = 0;
  trainer.stepped = true;
  ++total_steps_;
  resting_ = false;
  if (trainer.active()) {
    trainer.held_up += WaitedForAlone(trainer);
    ++active_at_[trainer.steps + 1];
    Deactivate(trainer);
  }
  fastest_ = std::max(fastest_, ++trainer.steps);
}

void Membership::Finish(Trainer& trainer) {
  if (trainer.finished) return;
  Deactivate(trainer);
  trainer.finished = true;
  ++finished_;
}

void Membership::Leave(Trainer& trainer) {
  if (!trainer.active()) return;
  Deactivate(trainer);
  trainer.left = true;
}

bool Membership::AnyPresent(absl::Duration patience, absl::Duration patience_for_first) const {
  return std::any_of(trainers_.begin(), trainers_.end(), [&](const auto& entry) {
    const Trainer& trainer = entry.second;
    const bool may_return = trainer.awaited || (trainer.client != 0 && !trainer.closed);
    const absl::Duration limit =
        trainer.awaited && entry.first == 0 ? patience_for_first : patience;
    return trainer.present || (may_return && Since(trainer.last_heard) < limit);
  });
}

bool Membership::CanEnd(uint64_t step) const {
  return !active_at_.empty() &&
         std::all_of(trainers_.begin(), trainers_.end(), [step](const auto& entry) {
           return !entry.second.active() || entry.second.steps >= step || entry.second.present;
         });
}

JobImage Membership::Export(uint64_t applied) const {
  const bool sync = mode_ == Mode::kSync;
  const bool ended = resting_ || (all_done() && (!sync || fastest_ <= applied));
  JobImage job{.step = sync ? applied : mean_steps()};
  for (const auto& [rank, trainer] : trainers_) {
    TrainerImage& image = job.trainers.emplace_back(trainer.work);
    image.rank = rank;
    // All servers of a synchronous job know of an end that came before their last step.
    image.finished = ended || (trainer.finished && (!sync || trainer.steps < applied));
    if (sync && trainer.steps > applied) {
      --image.steps;
      image.position = trainer.previous_position;
    }
  }
  return job;
}

void Membership::Restore(const JobImage& job) {
  const bool sync = mode_ == Mode::kSync;
  resting_ = !job.trainers.empty() && std::all_of(job.trainers.begin(), job.trainers.end(),
                                                  [](const auto& one) { return one.finished; });
  for (auto& [rank, trainer] : trainers_) trainer.work = {};
  for (const TrainerImage& image : job.trainers) {
    if (image.rank >= (sync ? expected_ : kMaxTrainers)) continue;
    Trainer& trainer = trainers_[image.rank];
    trainer.work = image;
    trainer.awaited = !trainer.present;
    trainer.last_heard = Clock::now();
  }
  active_at_.clear();
  fastest_ = sync ? job.step : 0;
  total_steps_ = finished_ = 0;
  for (auto& [rank, trainer] : trainers_) {
    trainer.finished = trainer.work.finished && !resting_ && (sync || !trainer.present);
    trainer.left = trainer.stepped = trainer.repeats = false;
    trainer.waiting_since.reset();
    trainer.steps = sync ? job.step : trainer.work.steps;
    if (sync && trainer.finished && job.step > 0) --trainer.steps;
    total_steps_ += trainer.work.steps;
    fastest_ = std::max(fastest_, trainer.steps);
    finished_ += trainer.finished;
    if (trainer.active()) ++active_at_[trainer.steps];
  }
}

bool Membership::OnlyRestingLeft() const {
  return resting_ && std::all_of(trainers_.begin(), trainers_.end(), [](const auto& entry) {
           return !entry.second.active() || entry.second.awaited;
         });
}

std::string Membership::Name(bool slowest_only) const {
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

void Membership::Report(v1::ServerStatus& status) const {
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

absl::Duration Membership::WaitedForAlone(const Trainer& trainer) const {
  if (trainer.steps != slowest() || active_at_.begin()->second > 1) return absl::ZeroDuration();
  std::optional<Clock::time_point> latest;
  for (const auto& [rank, other] : trainers_) latest = std::max(latest, other.waiting_since);
  return latest ? Since(*latest) : absl::ZeroDuration();
}

void Membership::Deactivate(const Trainer& trainer) {
  if (--active_at_[trainer.steps] == 0) active_at_.erase(trainer.steps);
}

}  // namespace sluice
