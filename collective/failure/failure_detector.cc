#include "collective/failure/failure_detector.h"

#include <algorithm>
#include <utility>

#include "cluster/rank_names.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::collective {

std::string NameCall(uint64_t call) {
  return call <= kStartUpCall ? "start-up" : Cat("call ", call - kStartUpCall);
}

RingFailure MakeFailure(const absl::Status& status, const std::vector<int>& lost_ranks) {
  RingFailure failure;
  failure.set_code(static_cast<int>(status.code()));
  // Protobuf would refuse the whole message for one byte that is not UTF-8.
  const std::string message(status.message().substr(0, 4096));
  failure.set_message(IsUtf8(message) ? message : Quote(message));
  failure.mutable_lost_ranks()->Add(lost_ranks.begin(), lost_ranks.end());
  return failure;
}

RingFailure LeftEarly(int rank, uint64_t last) {
  return MakeFailure(Aborted("rank ", rank, " closed its communicator after ", NameCall(last),
                             ", while other ranks made more calls"),
                     {rank});
}

HeartbeatConfig::HeartbeatConfig(absl::Duration heartbeat_timeout)
    : timeout(absl::ToChronoNanoseconds(std::min(heartbeat_timeout, absl::Hours(24 * 365)))),
      interval(std::clamp<Clock::duration>(timeout / 8, std::chrono::milliseconds(1),
                                           std::chrono::milliseconds(200))),
      suspect_after(std::min<Clock::duration>(timeout, std::chrono::seconds(1))) {}

FailureDetector::FailureDetector(int world, HeartbeatConfig config, Clock::time_point now)
    : config_(config), ranks_(world) {
  ForgiveSilence(now);
}

void FailureDetector::OnHeartbeat(Heartbeat heartbeat, Clock::time_point now) {
  if (heartbeat.has_trouble() && (!first_error_ || heartbeat.trouble().lost_ranks_size() > 0)) {
    first_error_ = heartbeat;
  }
  // A protobuf map has no order. The calls are sorted so that the error names the first that
  // differs.
  const std::map<uint64_t, std::string> calls(heartbeat.calls().begin(), heartbeat.calls().end());
  for (const auto& [call, description] : calls) Compare(call, {heartbeat.rank(), description});
  Rank& rank = ranks_[heartbeat.rank()];
  rank.heartbeat = std::move(heartbeat);
  rank.heard = now;
}

void FailureDetector::OnDisconnect(int rank) { ranks_[rank].dropped = true; }

void FailureDetector::ForgiveSilence(Clock::time_point now) {
  for (Rank& rank : ranks_) rank.heard = now;
}

RingStatus FailureDetector::Evaluate(Clock::time_point now) {
  if (std::optional<RingFailure> failure = Decide(now)) {
    *ring_status_.mutable_verdict() = *std::move(failure);
    return ring_status_;
  }
  uint64_t started = UINT64_MAX;
  uint64_t finished = UINT64_MAX;
  for (const Rank& rank : ranks_) {
    started = std::min(started, rank.heartbeat.started());
    finished = std::min(finished, rank.heartbeat.finished());
  }
  reported_calls_.erase(reported_calls_.begin(), reported_calls_.upper_bound(started));
  // While a failure is being examined, no more calls are confirmed, so that no rank starts one in a
  // ring that is about to fail.
  if (due_ == Deadline::max()) ring_status_.set_all_started(started);
  ring_status_.set_all_finished(finished);
  return ring_status_;
}

std::optional<RingFailure> FailureDetector::Decide(Clock::time_point now) {
  if (first_error_) {
    // Two errors have no deeper cause: that of a rank that has already given up on rank 0, and a
    // call to Abort.
    const RingFailure& error = first_error_->trouble();
    if (error.lost_ranks_size() > 0) return error;
    if (error.code() == static_cast<int>(absl::StatusCode::kCancelled)) return error;
  }
  if (disagreement_) return disagreement_;
  if (FindLost(now, config_.timeout)) {
    // Ranks often die together, and the survivors need the whole list, so wait briefly for more.
    due_ = std::min(due_, now + config_.interval / 2);
  } else if (std::optional<RingFailure> failure = FindEarlyLeaver()) {
    return failure;
  } else if (first_error_) {
    // Wait long enough for every live rank to send a heartbeat, so that the silent ones stand out.
    due_ = std::min(due_, now + 2 * config_.interval);
  }
  if (now < due_) return std::nullopt;

  due_ = Deadline::max();
  const bool late = first_error_ && first_error_->trouble().code() ==
                                        static_cast<int>(absl::StatusCode::kDeadlineExceeded);
  if (auto failure = FindLost(now, late ? config_.suspect_after : config_.timeout / 2))
    return failure;
  if (first_error_) return Explain(*first_error_);
  return std::nullopt;
}

void FailureDetector::Compare(uint64_t call, const ReportedCall& reported) {
  const ReportedCall& first = reported_calls_.try_emplace(call, reported).first->second;
  if (disagreement_ || first.description == reported.description) return;
  const auto [low, high] =
      std::minmax(first, reported,
                  [](const ReportedCall& a, const ReportedCall& b) { return a.rank < b.rank; });
  disagreement_ = MakeFailure(
      InvalidArgument("the ranks disagree about ", NameCall(call), ": rank ", low.rank, " makes ",
                      low.description, ", but rank ", high.rank, " makes ", high.description));
}

std::optional<RingFailure> FailureDetector::FindEarlyLeaver() const {
  uint64_t furthest = 0;
  for (const Rank& rank : ranks_) furthest = std::max(furthest, rank.heartbeat.started());
  std::optional<RingFailure> failure;
  for (const Rank& rank : ranks_) {
    if (!rank.heartbeat.leaving() || rank.heartbeat.started() == furthest) continue;
    if (failure) {
      failure->add_lost_ranks(rank.heartbeat.rank());
    } else {
      failure = LeftEarly(rank.heartbeat.rank(), rank.heartbeat.started());
    }
  }
  return failure;
}

std::optional<RingFailure> FailureDetector::FindLost(Clock::time_point now,
                                                     Clock::duration silence) const {
  std::vector<int> lost;
  std::string causes;
  for (int index = 1; index < ranks_.size(); ++index) {
    const Rank& rank = ranks_[index];
    if (rank.dropped ? rank.heartbeat.leaving() : now - rank.heard <= silence) continue;
    lost.push_back(index);
    if (lost.size() > 8) continue;
    const std::string quiet = FormatSeconds(absl::FromChrono(now - rank.heard));
    causes += Cat(causes.empty() ? "" : "; ", "rank ", index);
    if (rank.dropped) {
      causes += " has died (its connection closed)";
    } else if (rank.heartbeat.rank() != index) {
      causes += Cat(" has not reached rank 0 in ", quiet, " (check firewalls and the interface)");
    } else {
      causes += Cat(" is frozen or cut off (silent for ", quiet, ")");
    }
  }
  if (lost.empty()) return std::nullopt;
  return MakeFailure(Aborted(causes, lost.size() > 8 ? Cat("; ", lost.size(), " in all") : ""),
                     lost);
}

RingFailure FailureDetector::Explain(const Heartbeat& reporter) const {
  RingFailure failure = reporter.trouble();
  if (failure.code() != static_cast<int>(absl::StatusCode::kDeadlineExceeded)) return failure;
  std::vector<int> absent;
  std::vector<int> unfinished;
  for (int index = 0; index < ranks_.size(); ++index) {
    const Heartbeat& heartbeat = ranks_[index].heartbeat;
    if (heartbeat.started() < reporter.trouble_call()) absent.push_back(index);
    if (heartbeat.finished() < reporter.trouble_call()) unfinished.push_back(index);
  }
  if (!absent.empty()) {
    *failure.mutable_message() += Cat("; it waited for ", NameRanks(absent),
                                      ", alive but not yet at that call; raise the timeout if that "
                                      "is only slowness");
  } else if (!unfinished.empty()) {
    *failure.mutable_message() += Cat("; still inside it: ", NameRanks(unfinished));
  }
  return failure;
}

}  // namespace sluice::collective
