#include "server/training/steps.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "core/log.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

constexpr char kEndTopic[] = "\nend";

// Each parameter's gradients in the order added, and the parameters in the order first seen.
class Batch {
 public:
  void Add(std::vector<Contribution> contributions, float weight) {
    for (Contribution& contribution : contributions) {
      const auto [slot, added] = index_.try_emplace(contribution.target.get(), sums_.size());
      if (added) sums_.push_back({std::move(contribution.target)});
      sums_[slot->second].gradients.push_back({std::move(contribution.gradient), weight});
    }
  }

  absl::Status Apply(bool deltas, ThreadPool& pool) {
    for (Sum& sum : sums_) {
      Parameter& parameter = sum.target->parameter();
      const absl::Status status =
          deltas ? parameter.Add(sum.gradients, pool) : parameter.Apply(sum.gradients, pool);
      if (!status.ok()) return Annotate(status, "update ", Quote(sum.target->declaration().name()));
      sum.gradients.clear();
    }
    return absl::OkStatus();
  }

 private:
  struct Sum {
    std::shared_ptr<DeclaredParameter> target;
    std::vector<Gradient> gradients;
  };

  absl::flat_hash_map<DeclaredParameter*, size_t> index_;
  std::vector<Sum> sums_;
};

// A step that looks a table up need not push to it.
void KeepSightings(const Store& store) {
  for (const std::shared_ptr<DeclaredParameter>& trainable : store.Trainables()) {
    if (Table* table = trainable->table()) table->KeepSightings();
  }
}

}  // namespace

Steps::Steps(const ServerOptions& options, WaitQueue& room, Store& store,
             std::shared_mutex& weights, ThreadPool& pool, Telemetry& telemetry)
    : options_(options),
      waiting_(room),
      store_(store),
      weights_(weights),
      pool_(pool),
      telemetry_(telemetry),
      roster_(options),
      run_(options.checkpoint_dir.empty() ? 1 : 0) {}

absl::Status Steps::Join(const Caller& caller) {
  MutexLock lock(mutex_);
  return Admit(caller).status();
}

void Steps::Heard(const Caller& caller) { Join(caller).IgnoreError(); }

void Steps::ClientGone(uint64_t client, bool for_good) {
  {
    MutexLock lock(mutex_);
    Membership::Trainer* trainer = roster_.FindClient(client);
    if (trainer == nullptr) return;
    trainer->present = false;
    trainer->closed |= for_good;
    trainer->waiting_since.reset();
    if (for_good && options_.mode != Mode::kSync) roster_.Leave(*trainer);
    roster_changed_.NotifyAll();
  }
  Advance();
}

void Steps::WhenReady(const CallPtr& call, const Next& next) {
  absl::Status status;
  if (call->caller.rank >= 0) {
    MutexLock lock(mutex_);
    const absl::StatusOr<Membership::Trainer*> admitted = Admit(call->caller);
    status = failure_.ok() ? admitted.status() : failure_;
    if (status.ok() && (paused_ || MustWait(**admitted))) {
      if (!(*admitted)->waiting_since) (*admitted)->waiting_since = Clock::now();
      auto explain = [this](const Call& late) {
        MutexLock explaining(mutex_);
        return ExplainWait(late.timeout);
      };
      status = waiting_.Park(
          kStepTopic,
          {call, [this, next](const CallPtr& woken) { WhenReady(woken, next); }, explain});
      if (status.ok()) return;
    } else if (status.ok() && (*admitted)->waiting_since) {
      telemetry_.Waited(*(*admitted)->waiting_since, call->caller);
      (*admitted)->waited += Since(*std::exchange((*admitted)->waiting_since, std::nullopt));
    }
  }
  if (!status.ok()) return call->Finish(status);
  next(call);
}

absl::Status Steps::Push(Call& call, std::vector<Contribution> contributions) {
  RETURN_IF_ERROR(options_.mode == Mode::kSync ? AddShare(call, std::move(contributions))
                                               : ApplyNow(call, std::move(contributions)));
  call.reply.response.set_pushed(true);
  if (call.request.train().end_step()) Advance();
  return absl::OkStatus();
}

absl::StatusOr<Membership::Trainer*> Steps::AdmitPush(const Caller& caller) {
  RETURN_IF_ERROR(failure_);
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, Admit(caller));
  if (!trainer->finished) return trainer;
  return FailedPrecondition("trainer ", caller.rank, " has finished, and cannot push");
}

absl::Status Steps::AddShare(const Call& call, std::vector<Contribution> contributions) {
  const v1::Train& train = call.request.train();
  MutexLock lock(mutex_);
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, AdmitPush(call.caller));
  if (trainer->steps > applied_) {
    return FailedPrecondition("trainer ", call.caller.rank, " has already ended this step");
  }
  Share& share = shares_[call.caller.rank];
  for (Contribution& one : contributions) share.contributions.push_back(std::move(one));
  share.samples = train.samples();
  share.ended = train.end_step();
  if (train.end_step()) roster_.EndStep(*trainer, train.position());
  return absl::OkStatus();
}

absl::Status Steps::Finish(const Caller& caller) {
  {
    MutexLock lock(mutex_);
    RETURN_IF_ERROR(failure_);
    ASSIGN_OR_RETURN(Membership::Trainer * trainer, Admit(caller));
    if (auto share = shares_.find(caller.rank); share != shares_.end() && !share->second.ended) {
      return FailedPrecondition("trainer ", caller.rank, " has pushed gradients for step ",
                                applied_ + 1, "; end that step before finishing");
    }
    roster_.Finish(*trainer);
    roster_changed_.NotifyAll();
  }
  Advance();
  return absl::OkStatus();
}

void Steps::AwaitTrainers(const CallPtr& call, const Next& next) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    status = failure_;
    if (status.ok() && (!roster_.all_done() || applying_ || !shares_.empty())) {
      auto explain = [this](const Call& late) {
        MutexLock explaining(mutex_);
        return DeadlineExceeded("still training after ", FormatSeconds(late.timeout), ": ",
                                roster_.Name(false));
      };
      status = waiting_.Park(
          kEndTopic,
          {call, [this, next](const CallPtr& woken) { AwaitTrainers(woken, next); }, explain});
      if (status.ok()) return;
    }
  }
  status.ok() ? next(call) : call->Finish(status);
}

void Steps::Sweep(absl::Duration stalled) {
  {
    MutexLock lock(mutex_);
    for (auto& [rank, trainer] : roster_.trainers()) {
      trainer.last_heard += absl::ToChronoNanoseconds(stalled);
      if (trainer.waiting_since) *trainer.waiting_since += absl::ToChronoNanoseconds(stalled);
    }
    if (!failure_.ok()) return;
    failure_ = FindFailure();
    if (!failure_.ok()) LogWarning(Cat("the job failed: ", failure_.message()));
    roster_changed_.NotifyAll();
  }
  Advance();
}

absl::Status Steps::FindFailure() {
  absl::Duration longest_wait;
  const bool someone_lives =
      std::any_of(roster_.trainers().begin(), roster_.trainers().end(), [&](const auto& entry) {
        return entry.second.present &&
               Since(entry.second.last_heard) < options_.heartbeat_timeout / 2;
      });
  for (auto& [rank, trainer] : roster_.trainers()) {
    if (trainer.waiting_since) longest_wait = std::max(longest_wait, Since(*trainer.waiting_since));
    const absl::Duration silence = Since(trainer.last_heard);
    const bool watched =
        trainer.awaited ? options_.mode != Mode::kSync && someone_lives : trainer.client != 0;
    if (!trainer.active() || !watched || silence <= options_.heartbeat_timeout) continue;
    const std::string dead = Cat("trainer ", rank, " has been silent for ", FormatSeconds(silence),
                                 ": it died, froze, or left without finishing");
    if (options_.mode != Mode::kSync) {
      LogWarning(dead + "; going on without it");
      roster_.Leave(trainer);
    } else if (roster_.fastest() > trainer.steps || roster_.any_finished() || someone_lives) {
      return Unavailable("step ", applied_ + 1, ": ", dead);
    }
  }
  if (applying_ || HeldByCheckpoint() || longest_wait <= options_.step_timeout)
    return absl::OkStatus();
  return DeadlineExceeded(ExplainWait(longest_wait).message(),
                          "; raise --step-timeout if it is only slow");
}

bool Steps::WaitForEnd(Deadline deadline) {
  MutexLock lock(mutex_);
  do {
    // A trainer whose link broke may still want the final weights.
    const absl::Duration patience =
        failure_.ok() ? options_.heartbeat_timeout : absl::ZeroDuration();
    const bool over =
        !failure_.ok() ? !applying_ : roster_.all_done() && !applying_ && shares_.empty();
    if (over && !roster_.AnyPresent(patience, failure_.ok() ? options_.step_timeout : patience)) {
      return true;
    }
  } while (roster_changed_.WaitUntil(mutex_, deadline));
  return false;
}

absl::Status Steps::failure() const {
  MutexLock lock(mutex_);
  return failure_;
}

void Steps::Report(v1::ServerStatus& status) const {
  MutexLock lock(mutex_);
  status.set_mode(static_cast<v1::Mode>(options_.mode));
  status.set_step(options_.mode == Mode::kSync ? applied_.load() : roster_.slowest());
  status.set_failure(std::string(failure_.message()));
  roster_.Report(status);
}

absl::StatusOr<Membership::Trainer*> Steps::Admit(const Caller& caller) {
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, AdmitInAnyRun(caller));
  if (trainer->run != 0 && trainer->run != run_) return Returned();
  return trainer;
}

absl::Status Steps::Returned() {
  return Aborted("the job has returned to a checkpoint; connect anew, and resume");
}

bool Steps::HeldByCheckpoint() const {
  return paused_ || (options_.mode == Mode::kSync && roster_.slowest() > ceiling_);
}

absl::StatusOr<Membership::Trainer*> Steps::AdmitInAnyRun(const Caller& caller) {
  bool replaced = false;
  absl::StatusOr<Membership::Trainer*> trainer = roster_.Admit(caller, replaced);
  if (replaced) {
    const uint64_t earlier_run = std::exchange((*trainer)->run, 0);
    (*trainer)->repeats |= earlier_run != 0 && earlier_run == run_;
    // What an earlier incarnation left half pushed will be pushed again.
    auto share = shares_.find(caller.rank);
    if (share != shares_.end() && !share->second.ended) shares_.erase(share);
  }
  return trainer;
}

bool Steps::MustWait(const Membership::Trainer& trainer) const {
  if (options_.mode == Mode::kSync) return trainer.steps > applied_ || trainer.steps >= last_step_;
  return options_.mode == Mode::kSsp && trainer.active() && trainer.replay_steps == 0 &&
         trainer.steps > roster_.slowest() + options_.staleness;
}

absl::Status Steps::ExplainWait(absl::Duration waited) const {
  if (HeldByCheckpoint()) {
    return DeadlineExceeded("the step has waited ", FormatSeconds(waited),
                            " for a checkpoint; check the disk of ", options_.checkpoint_dir);
  }
  return DeadlineExceeded("step ", roster_.slowest() + 1, ": no gradient in ",
                          FormatSeconds(waited), " from ", roster_.Name(true));
}

void Steps::Advance() {
  const bool sync = options_.mode == Mode::kSync;
  bool wake_trainers = false;
  bool at_ceiling = false;
  bool ended = false;
  while (true) {
    std::map<int, Share> due;
    {
      MutexLock lock(mutex_);
      if (applying_) break;
      if (!sync || !failure_.ok() || roster_.slowest() <= applied_ || paused_ ||
          applied_ >= ceiling_) {
        const uint64_t reached = sync ? applied_.load() : roster_.slowest();
        wake_trainers = std::exchange(released_, reached) != reached || !failure_.ok();
        ended = roster_.all_done() || !failure_.ok();
        break;
      }
      applying_ = true;
      applying_step_ = applied_ + 1;
      due.swap(shares_);
    }
    const absl::Status status = ApplyStep(std::move(due));
    MutexLock lock(mutex_);
    applying_ = false;
    failure_.Update(status);
    at_ceiling = applied_ >= ceiling_;
    if (at_ceiling || applied_ >= last_step_ || roster_.all_done()) roster_changed_.NotifyAll();
  }
  if (at_ceiling && at_ceiling_) at_ceiling_();
  if (wake_trainers) waiting_.Wake(kStepTopic);
  if (!ended) return;
  waiting_.Wake(kEndTopic);
  if (const absl::Status why = failure(); !why.ok()) {
    waiting_.Fail(
        [](const Call& call) { return call.request.has_declare() || call.request.has_train(); },
        why);
  }
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): changed through a structured binding.
absl::Status Steps::ApplyStep(std::map<int, Share> shares) {
  double samples = 0;
  for (const auto& [rank, share] : shares) samples += static_cast<double>(share.samples);
  Batch batch;
  for (auto& [rank, share] : shares) {
    if (share.samples == 0) continue;
    batch.Add(std::move(share.contributions),
              static_cast<float>(static_cast<double>(share.samples) / samples));
  }
  {
    const Clock::time_point began = Clock::now();
    const std::unique_lock no_readers(weights_);
    const absl::Status status = batch.Apply(false, pool_);
    torn_ = !status.ok();
    if (counts_sightings_) KeepSightings(store_);
    RETURN_IF_ERROR(Annotate(status, "step ", applied_ + 1));
    telemetry_.Applied(began, ++applied_);
  }
  store_.WeightsChanged();
  return absl::OkStatus();
}

absl::Status Steps::ApplyNow(const Call& call, std::vector<Contribution> contributions) {
  const v1::Train& train = call.request.train();
  Batch batch;
  batch.Add(std::move(contributions), 1);
  {
    const Clock::time_point began = Clock::now();
    // A checkpoint sees the push both applied and counted, or neither.
    const std::shared_lock beside_others(weights_);
    {
      MutexLock lock(mutex_);
      ASSIGN_OR_RETURN(Membership::Trainer * trainer, AdmitPush(call.caller));
      if (trainer->SkipsReplayed(train.end_step())) return absl::OkStatus();
      ++trainer->applying;
    }
    const absl::Status status = batch.Apply(options_.mode == Mode::kGeo, pool_);
    telemetry_.Applied(began, 0);
    MutexLock lock(mutex_);
    Membership::Trainer& trainer = roster_.trainers().at(call.caller.rank);
    --trainer.applying;
    RETURN_IF_ERROR(status);
    ++trainer.work.open_pushes;
    if (train.end_step()) roster_.EndStep(trainer, train.position());
  }
  store_.WeightsChanged();
  return absl::OkStatus();
}

}  // namespace sluice
