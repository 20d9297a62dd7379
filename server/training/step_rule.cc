#include "server/training/step_rule.h"

#include <algorithm>
#include <utility>

namespace sluice {
namespace {

StepRule::Limit Lowest(StepRule::Limit a, StepRule::Limit b) {
  return {std::min(a.last_applied, b.last_applied),
          std::min(a.trainers_wait_at, b.trainers_wait_at)};
}

}  // namespace

StepRule::StepRule(Mode mode, int trainers, int staleness) : mode_(mode), staleness_(staleness) {
  for (int rank = 0; rank < trainers; ++rank) Activate(rank);
}

void StepRule::Activate(int rank) {
  Trainer& trainer = trainers_[rank];
  if (trainer.active) return;
  trainer = {std::max(trainer.steps, slowest()), true};
  ++active_at_[trainer.steps];
}

void StepRule::Deactivate(int rank) {
  Trainer& trainer = trainers_.at(rank);
  if (std::exchange(trainer.active, false)) Uncount(trainer);
}

void StepRule::EndStep(int rank) {
  Trainer& trainer = trainers_.at(rank);
  if (trainer.active) {
    ++active_at_[trainer.steps + 1];
    Uncount(trainer);
  }
  fastest_ = std::max(fastest_, ++trainer.steps);
}

void StepRule::EndApply(bool applied) {
  applying_ = false;
  applied_ += applied;
}

uint64_t StepRule::AddHold(Limit limit) {
  holds_[++last_hold_] = limit;
  limit_ = Lowest(limit_, limit);
  return last_hold_;
}

void StepRule::RemoveHold(uint64_t hold) {
  if (holds_.extract(hold).mapped().trainers_wait_at != kNoLimit) released_.reset();
  limit_ = {};
  for (const auto& [number, limit] : holds_) limit_ = Lowest(limit_, limit);
}

bool StepRule::TakeRelease() { return std::exchange(released_, step()) != step(); }

void StepRule::Restore(uint64_t applied, std::map<int, Trainer> trainers) {
  trainers_ = std::move(trainers);
  fastest_ = applied_ = applied;
  active_at_.clear();
  for (const auto& [rank, trainer] : trainers_) {
    fastest_ = std::max(fastest_, trainer.steps);
    if (trainer.active) ++active_at_[trainer.steps];
  }
  released_ = step();
}

bool StepRule::MustWait(int rank, bool replaying) const {
  const Trainer& asking = trainer(rank);
  if (asking.steps >= limit_.trainers_wait_at) return true;
  if (synchronous()) return asking.steps > applied_;
  return mode_ == Mode::kSsp && asking.active && !replaying &&
         asking.steps > slowest() + staleness_;
}

bool StepRule::step_is_due() const {
  return synchronous() && !applying_ && slowest() > applied_ && applied_ < limit_.last_applied;
}

bool StepRule::held() const {
  return limit_.trainers_wait_at == 0 || (synchronous() && slowest() > limit_.last_applied);
}

bool StepRule::at_limit() const {
  return applied_ >= std::min(limit_.last_applied, limit_.trainers_wait_at);
}

int StepRule::active() const {
  int count = 0;
  for (const auto& [steps, trainers] : active_at_) count += trainers;
  return count;
}

bool StepRule::IsAmongSlowest(int rank) const {
  return trainer(rank).active && trainer(rank).steps == slowest();
}

bool StepRule::IsAloneSlowest(int rank) const {
  return IsAmongSlowest(rank) && active_at_.begin()->second == 1;
}

void StepRule::Uncount(const Trainer& trainer) {
  if (--active_at_[trainer.steps] == 0) active_at_.erase(trainer.steps);
}

}  // namespace sluice
