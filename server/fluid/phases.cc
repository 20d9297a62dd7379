#include "server/fluid/phases.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::fluid {
namespace {

constexpr char kFetchingTopic[] = "fetching";
constexpr char kSendingTopic[] = "sending";

std::string NameSilentTrainers(const Phases::Shares& shares) {
  constexpr int kMostNamed = 8;
  std::string names;
  int count = 0;
  for (const auto& [rank, slots] : shares) {
    if (slots.empty() && ++count <= kMostNamed) names += Cat(count > 1 ? ", " : "", rank);
  }
  if (count == 0) return "every trainer has sent gradients";
  return Cat("no gradient from trainer ", names, count > kMostNamed ? " and others" : "");
}

}  // namespace

Phases::Phases(int trainers, Timer& timer, ApplyStep apply)
    : apply_(std::move(apply)), waiting_(timer) {
  for (int rank = 0; rank < trainers; ++rank) shares_[rank];
}

absl::Status Phases::Hold(int rank, const std::string& parameter, Slot slot) {
  MutexLock lock(mutex_);
  RETURN_IF_ERROR(failure_);
  const auto share = shares_.find(rank);
  if (share == shares_.end()) {
    return FailedPrecondition("trainer ", rank, " has completed, and cannot send gradients");
  }
  std::swap(share->second[parameter], slot);
  return absl::OkStatus();
}

void Phases::Pass(Signal signal, int rank, Deadline deadline, StatusCallback done) {
  auto call = std::make_shared<Call>();
  call->caller.rank = rank;
  call->timeout = Until(deadline);
  call->deadline = deadline;
  call->done = [done = std::move(done)](const Reply& reply) { done(reply.status); };
  Try(signal, call);
}

void Phases::Try(Signal signal, const CallPtr& call) {
  const bool batch = signal == Signal::kBatchBarrier;
  absl::Status status;
  bool parked = false;
  {
    MutexLock lock(mutex_);
    if (!failure_.ok()) {
      status = failure_;
    } else if (MustWait(signal, call->caller.rank)) {
      status = waiting_.Park(batch ? kSendingTopic : kFetchingTopic,
                             {call, [this, signal](const CallPtr& woken) { Try(signal, woken); },
                              [this, signal](const Call& late) { return GiveUp(signal, late); }});
      parked = status.ok();
      if (parked && batch) ++early_barriers_;
    } else {
      status = Count(signal, call->caller.rank);
    }
  }
  if (!parked) call->Finish(status);
  Advance();
}

bool Phases::MustWait(Signal signal, int rank) const {
  if (signal == Signal::kBatchBarrier) return phase_ != Phase::kSending && !shares_.empty();
  if (signal != Signal::kComplete) return phase_ != Phase::kFetching;
  // A trainer that leaves straight after its batch barrier still takes part in that step.
  const auto share = shares_.find(rank);
  const bool in_step = share != shares_.end() && !share->second.empty() && barriers_ > 0;
  return phase_ == Phase::kApplying || (phase_ == Phase::kSending && in_step);
}

absl::Status Phases::Count(Signal signal, int rank) {
  if (signal == Signal::kRead) return absl::OkStatus();
  if (signal != Signal::kComplete) {
    ++barriers_;
    return absl::OkStatus();
  }
  const auto share = shares_.find(rank);
  if (share == shares_.end()) return absl::OkStatus();
  if (!share->second.empty()) {
    return FailedPrecondition("trainer ", rank, " has sent gradients for step ", step_,
                              "; send a batch barrier before completing");
  }
  shares_.erase(share);
  // Its last act was a fetch barrier, which no longer counts.
  if (phase_ == Phase::kFetching && barriers_ > 0) --barriers_;
  return absl::OkStatus();
}

absl::Status Phases::GiveUp(Signal signal, const Call& call) {
  MutexLock lock(mutex_);
  if (signal == Signal::kBatchBarrier && early_barriers_ > 0) --early_barriers_;
  const std::string line = Cat("step ", step_, ": ", barriers_, " of ", shares_.size(),
                               phase_ == Phase::kFetching ? " fetch" : " batch", " barriers in ",
                               FormatSeconds(call.timeout), "; ", NameSilentTrainers(shares_));
  LogWarning(line);
  return absl::DeadlineExceededError(line);
}

void Phases::Advance() {
  Shares due;
  Phase entered = Phase::kFetching;
  {
    MutexLock lock(mutex_);
    if (!failure_.ok() || phase_ == Phase::kApplying) return;
    if (phase_ == Phase::kFetching) {
      if (shares_.empty() || std::max(barriers_, early_barriers_) < shares_.size()) return;
      early_barriers_ = 0;
      entered = Phase::kSending;
    } else if (!shares_.empty()) {
      if (barriers_ < shares_.size()) return;
      for (auto& [rank, slots] : shares_) due[rank].swap(slots);
      entered = Phase::kApplying;
    }
    phase_ = entered;
    barriers_ = 0;
  }
  if (entered == Phase::kApplying) {
    return apply_(std::move(due), [this](const absl::Status& status) { StepApplied(status); });
  }
  waiting_.Wake(entered == Phase::kSending ? kSendingTopic : kFetchingTopic);
}

void Phases::StepApplied(const absl::Status& status) {
  {
    MutexLock lock(mutex_);
    failure_.Update(status);
    phase_ = Phase::kFetching;
    ++step_;
  }
  if (!status.ok()) waiting_.Wake(kSendingTopic);
  waiting_.Wake(kFetchingTopic);
  Advance();
}

}  // namespace sluice::fluid
