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

Membership::Membership(int expected, StepRule& rule) : expected_(expected), rule_(rule) {
  for (int rank = 0; rank < expected_; ++rank) Entry(rank);
}

Membership::Trainer& Membership::Entry(int rank) {
  const auto [entry, added] = trainers_.try_emplace(rank);
  if (added) {
    entry->second.work.rank = rank;
    rule_.Activate(rank);
  }
  return entry->second;
}

void Membership::PlaceNewcomer(Trainer& newcomer) {
  const TrainerImage* slowest = nullptr;
  for (const auto& [rank, other] : trainers_) {
    if (other.newcomer || !other.active() || &other == &newcomer) continue;
    if (slowest == nullptr || other.work.steps < slowest->steps) slowest = &other.work;
  }
  if (slowest == nullptr || slowest->steps == 0) return;
  newcomer.newcomer = true;
  newcomer.work.steps = slowest->steps;
  // A geo trainer's steps here are exchanges, and its position begins with its own steps.
  if (rule_.mode() == Mode::kGeo) {
    newcomer.work.position = slowest->position.substr(0, slowest->position.find(' ') + 1);
  }
}

absl::StatusOr<Membership::Trainer*> Membership::Admit(const Caller& caller, bool& replaced) {
  if (caller.rank < 0) return FailedPrecondition("this client has no rank, so it cannot train");
  if (caller.rank >= (rule_.synchronous() ? expected_ : kMaxTrainers)) {
    return InvalidArgument("rank ", caller.rank, " is too high for a job of ", expected_,
                           " trainers; ranks count from 0, and --trainers sets their number");
  }
  const bool known = trainers_.contains(caller.rank);
  Trainer& trainer = Entry(caller.rank);
  if (!known) PlaceNewcomer(trainer);
  std::vector<uint64_t>& earlier = trainer.earlier_clients;
  if (std::find(earlier.begin(), earlier.end(), caller.client) != earlier.end()) {
    return PermissionDenied("a newer process has joined as trainer ", caller.rank,
                            ", so this one is shut out; give each trainer its own rank");
  }
  replaced = trainer.client != caller.client;
  if (replaced && trainer.client != 0) earlier.push_back(trainer.client);
  if (replaced) trainer.replay_steps = trainer.replay_pushes = 0;
  if (replaced && trainer.finished && !rule_.synchronous()) {
    --finished_;
    trainer.finished = false;
    trainer.left = true;
  }
  trainer.client = caller.client;
  // A call can outlive its client inside the server, so it must not revive one that is gone.
  if (replaced || trainer.present || caller.client == 0) Heard(trainer);
  return &trainer;
}

void Membership::Heard(Trainer& trainer) {
  if (std::exchange(trainer.left, false) && !trainer.finished) rule_.Activate(trainer.rank());
  trainer.awaited = trainer.closed = false;
  trainer.present = trainer.client != 0;
  trainer.seen = true;
  trainer.last_heard = Clock::now();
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
  trainer.newcomer = false;
  ++total_steps_;
  restored_after_end_ = false;
  trainer.held_up += WaitedForAlone(trainer);
  rule_.EndStep(trainer.rank());
}

void Membership::Finish(Trainer& trainer) {
  if (trainer.finished) return;
  rule_.Deactivate(trainer.rank());
  trainer.finished = true;
  ++finished_;
}

void Membership::Leave(Trainer& trainer) {
  if (!trainer.active()) return;
  rule_.Deactivate(trainer.rank());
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
  return rule_.any_active() &&
         std::all_of(trainers_.begin(), trainers_.end(), [&](const auto& entry) {
           const auto& [rank, trainer] = entry;
           return !trainer.active() || trainer.present || rule_.trainer(rank).steps >= step;
         });
}

JobImage Membership::Export() const {
  const uint64_t applied = rule_.applied();
  const bool sync = rule_.synchronous();
  const bool ended = restored_after_end_ || (all_done() && (!sync || rule_.fastest() <= applied));
  JobImage job{.step = sync ? applied : mean_steps()};
  for (const auto& [rank, trainer] : trainers_) {
    if (trainer.newcomer && trainer.work.open_pushes == 0) continue;
    TrainerImage& image = job.trainers.emplace_back(trainer.work);
    const uint64_t steps = rule_.trainer(rank).steps;
    // All servers of a synchronous job must save the same thing. Only a trainer that finished
    // before the last step is sure to have told them all, since none could apply that step
    // otherwise.
    image.finished = ended || (trainer.finished && (!sync || steps < applied));
    // A step that the trainer has ended but that has not applied will be pushed again.
    if (sync && steps > applied) {
      --image.steps;
      image.position = trainer.previous_position;
    }
  }
  return job;
}

void Membership::Restore(const JobImage& job) {
  const bool sync = rule_.synchronous();
  restored_after_end_ =
      !job.trainers.empty() && std::all_of(job.trainers.begin(), job.trainers.end(),
                                           [](const auto& one) { return one.finished; });
  for (auto& [rank, trainer] : trainers_) {
    trainer.work = {.rank = rank, .steps = sync ? job.step : 0};
    trainer.newcomer = !job.trainers.empty();
  }
  for (const TrainerImage& image : job.trainers) {
    if (image.rank >= (sync ? expected_ : kMaxTrainers)) continue;
    Trainer& trainer = Entry(image.rank);
    trainer.work = image;
    trainer.newcomer = false;
    trainer.awaited = !trainer.present;
    trainer.last_heard = Clock::now();
  }
  for (auto& [rank, trainer] : trainers_) {
    trainer.finished = trainer.work.finished && !restored_after_end_ && (sync || !trainer.present);
    // Nobody waits for a rank that the job no longer counts on.
    trainer.left = rank >= expected_ && !trainer.present;
    trainer.stepped = trainer.repeats = false;
    trainer.waiting_since.reset();
  }
  total_steps_ = finished_ = 0;
  std::map<int, StepRule::Trainer> progress;
  for (auto& [rank, trainer] : trainers_) {
    if (!sync && trainer.newcomer) PlaceNewcomer(trainer);
    if (rank < expected_) total_steps_ += trainer.work.steps;
    finished_ += trainer.finished;
    // A synchronous trainer is saved as finished only if it stopped before the last step.
    const uint64_t sync_steps = job.step - (trainer.finished && job.step > 0);
    progress[rank] = {sync ? sync_steps : trainer.work.steps, trainer.active()};
  }
  rule_.Restore(sync ? job.step : 0, std::move(progress));
}

void Membership::ExportLive(v1::CopyState::Job& job) const {
  job.set_applied(rule_.applied());
  job.set_total_steps(total_steps_);
  job.set_restored_after_end(restored_after_end_);
  for (const auto& [rank, trainer] : trainers_) {
    const int ahead = rule_.synchronous() && rule_.trainer(rank).steps > rule_.applied() ? 1 : 0;
    job.set_total_steps(job.total_steps() - ahead);
    v1::CopyState::Trainer& live = *job.add_trainers();
    live.set_rank(rank);
    live.set_client(trainer.client);
    live.mutable_earlier_clients()->Assign(trainer.earlier_clients.begin(),
                                           trainer.earlier_clients.end());
    live.set_steps(trainer.work.steps - ahead);
    live.set_open_pushes(trainer.work.open_pushes);
    live.set_position(ahead != 0 ? trainer.previous_position : trainer.work.position);
    live.set_job_steps(rule_.trainer(rank).steps - ahead);
    live.set_run(trainer.run);
    live.set_replay_steps(trainer.replay_steps);
    live.set_replay_pushes(trainer.replay_pushes);
    live.set_seen(trainer.seen);
    live.set_closed(trainer.closed);
    live.set_finished(trainer.finished);
    live.set_left(trainer.left);
    live.set_newcomer(trainer.newcomer);
    live.set_stepped(trainer.stepped);
    live.set_repeats(trainer.repeats);
    live.set_awaited(trainer.awaited);
  }
}

void Membership::ImportLive(const v1::CopyState::Job& job) {
  total_steps_ = job.total_steps();
  restored_after_end_ = job.restored_after_end();
  finished_ = 0;
  trainers_.clear();
  std::map<int, StepRule::Trainer> progress;
  for (const v1::CopyState::Trainer& live : job.trainers()) {
    const Trainer& trainer = trainers_[live.rank()] = {
        .client = live.client(),
        .earlier_clients = {live.earlier_clients().begin(), live.earlier_clients().end()},
        .seen = live.seen(),
        .closed = live.closed(),
        .finished = live.finished(),
        .left = live.left(),
        .work = {live.rank(), live.steps(), live.open_pushes(), live.position()},
        .newcomer = live.newcomer(),
        .run = live.run(),
        .stepped = live.stepped(),
        .repeats = live.repeats(),
        .awaited = live.awaited(),
        .replay_steps = live.replay_steps(),
        .replay_pushes = live.replay_pushes()};
    finished_ += trainer.finished;
    progress[live.rank()] = {live.job_steps(), trainer.active()};
  }
  rule_.Restore(job.applied(), std::move(progress));
}

void Membership::AwaitAll() {
  for (auto& [rank, trainer] : trainers_) {
    trainer.present = false;
    trainer.last_heard = Clock::now();
  }
}

bool Membership::OnlyAwaitedAreLeft() const {
  return restored_after_end_ &&
         std::all_of(trainers_.begin(), trainers_.end(), [](const auto& entry) {
           return !entry.second.active() || entry.second.awaited;
         });
}

std::string Membership::Name(bool slowest_only) const {
  constexpr int kMostNamed = 8;
  std::string names;
  int count = 0;
  for (const auto& [rank, trainer] : trainers_) {
    if (!trainer.active() || (slowest_only && !rule_.IsAmongSlowest(rank))) continue;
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
    reported.set_steps(rule_.trainer(rank).steps);
    if (trainer.finished) {
      reported.set_state(Reported::FINISHED);
    } else if (trainer.left || (trainer.client != 0 && !trainer.present)) {
      reported.set_state(Reported::LOST);
    } else if (trainer.seen) {
      reported.set_state(trainer.waiting_since ? Reported::WAITING : Reported::WORKING);
    }
    if (trainer.seen) reported.set_silent_ms(absl::ToInt64Milliseconds(Since(trainer.last_heard)));
    reported.set_holding_up(someone_waits && rule_.IsAmongSlowest(rank));
    const absl::Duration current =
        trainer.waiting_since ? Since(*trainer.waiting_since) : absl::ZeroDuration();
    reported.set_waited_ms(absl::ToInt64Milliseconds(trainer.waited + current));
    reported.set_held_up_ms(absl::ToInt64Milliseconds(trainer.held_up));
  }
}

absl::Duration Membership::WaitedForAlone(const Trainer& trainer) const {
  if (!rule_.IsAloneSlowest(trainer.rank())) return absl::ZeroDuration();
  std::optional<Clock::time_point> latest;
  for (const auto& [rank, other] : trainers_) latest = std::max(latest, other.waiting_since);
  return latest ? Since(*latest) : absl::ZeroDuration();
}

}  // namespace sluice
