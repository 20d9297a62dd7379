#include "collective/failure/judge.h"

#include <algorithm>
#include <utility>

#include "cluster/rank_names.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::collective {

std::string NameCall(uint64_t call) {
  return call <= kStartUpCall ? "start-up" : Cat("call ", call - kStartUpCall);
}

v1::Verdict MakeVerdict(const absl::Status& status, const std::vector<int>& lost_ranks) {
  v1::Verdict verdict;
  verdict.set_code(static_cast<int>(status.code()));
  // Protobuf would refuse the whole message for one byte that is not UTF-8.
  const std::string message(status.message().substr(0, 4096));
  verdict.set_message(IsUtf8(message) ? message : Quote(message));
  verdict.mutable_lost_ranks()->Add(lost_ranks.begin(), lost_ranks.end());
  return verdict;
}

v1::Verdict LeftEarly(int rank, uint64_t last) {
  return MakeVerdict(Aborted("rank ", rank, " closed its communicator after ", NameCall(last),
                             ", while other ranks made more calls"),
                     {rank});
}

Rhythm::Rhythm(absl::Duration heartbeat_timeout)
    : dead(absl::ToChronoNanoseconds(std::min(heartbeat_timeout, absl::Hours(24 * 365)))),
      beat(std::clamp<Clock::duration>(dead / 8, std::chrono::milliseconds(1),
                                       std::chrono::milliseconds(200))),
      suspect(std::min<Clock::duration>(dead, std::chrono::seconds(1))) {}

Judge::Judge(int world, Rhythm rhythm, Clock::time_point now) : rhythm_(rhythm), ranks_(world) {
  Excuse(now);
}

void Judge::Hear(v1::Pulse pulse, Clock::time_point now) {
  if (pulse.has_trouble() && (!first_trouble_ || pulse.trouble().lost_ranks_size() > 0)) {
    first_trouble_ = pulse;
  }
  // In order, so that the error names the first call that differs.
  const std::map<uint64_t, std::string> calls(pulse.calls().begin(), pulse.calls().end());
  for (const auto& [call, description] : calls) Compare(call, {pulse.rank(), description});
  Rank& rank = ranks_[pulse.rank()];
  rank.pulse = std::move(pulse);
  rank.heard = now;
}

void Judge::Drop(int rank) { ranks_[rank].dropped = true; }

void Judge::Excuse(Clock::time_point now) {
  for (Rank& rank : ranks_) rank.heard = now;
}

v1::Ruling Judge::Rule(Clock::time_point now) {
  if (std::optional<v1::Verdict> verdict = Decide(now)) {
    *ruling_.mutable_verdict() = *std::move(verdict);
    return ruling_;
  }
  uint64_t started = UINT64_MAX;
  uint64_t finished = UINT64_MAX;
  for (const Rank& rank : ranks_) {
    started = std::min(started, rank.pulse.started());
    finished = std::min(finished, rank.pulse.finished());
  }
  claims_.erase(claims_.begin(), claims_.upper_bound(started));
  // Nobody goes ahead into a ring that is about to fail.
  if (due_ == Deadline::max()) ruling_.set_all_started(started);
  ruling_.set_all_finished(finished);
  return ruling_;
}

std::optional<v1::Verdict> Judge::Decide(Clock::time_point now) {
  if (first_trouble_) {
    // These have no deeper cause: an abort, and a rank that has already given up on the judge.
    const v1::Verdict& trouble = first_trouble_->trouble();
    if (trouble.lost_ranks_size() > 0) return trouble;
    if (trouble.code() == static_cast<int>(absl::StatusCode::kCancelled)) return trouble;
  }
  if (disagreement_) return disagreement_;
  if (FindLost(now, rhythm_.dead)) {
    // Ranks often die together, and the survivors need the whole list.
    due_ = std::min(due_, now + rhythm_.beat / 2);
  } else if (std::optional<v1::Verdict> verdict = FindEarlyLeaver()) {
    return verdict;
  } else if (first_trouble_) {
    // Time for every live rank to send a pulse.
    due_ = std::min(due_, now + 2 * rhythm_.beat);
  }
  if (now < due_) return std::nullopt;

  due_ = Deadline::max();
  const bool late = first_trouble_ && first_trouble_->trouble().code() ==
                                          static_cast<int>(absl::StatusCode::kDeadlineExceeded);
  if (auto verdict = FindLost(now, late ? rhythm_.suspect : rhythm_.dead / 2)) return verdict;
  if (first_trouble_) return Explain(*first_trouble_);
  return std::nullopt;
}

void Judge::Compare(uint64_t call, const Claim& claim) {
  const Claim& first = claims_.try_emplace(call, claim).first->second;
  if (disagreement_ || first.description == claim.description) return;
  const auto [low, high] =
      std::minmax(first, claim, [](const Claim& a, const Claim& b) { return a.rank < b.rank; });
  disagreement_ = MakeVerdict(
      InvalidArgument("the ranks disagree about ", NameCall(call), ": rank ", low.rank, " makes ",
                      low.description, ", but rank ", high.rank, " makes ", high.description));
}

std::optional<v1::Verdict> Judge::FindEarlyLeaver() const {
  uint64_t furthest = 0;
  for (const Rank& rank : ranks_) furthest = std::max(furthest, rank.pulse.started());
  std::optional<v1::Verdict> verdict;
  for (const Rank& rank : ranks_) {
    if (!rank.pulse.leaving() || rank.pulse.started() == furthest) continue;
    if (verdict) {
      verdict->add_lost_ranks(rank.pulse.rank());
    } else {
      verdict = LeftEarly(rank.pulse.rank(), rank.pulse.started());
    }
  }
  return verdict;
}

std::optional<v1::Verdict> Judge::FindLost(Clock::time_point now, Clock::duration silence) const {
  std::vector<int> lost;
  std::string causes;
  for (int index = 1; index < ranks_.size(); ++index) {
    const Rank& rank = ranks_[index];
    if (rank.dropped ? rank.pulse.leaving() : now - rank.heard <= silence) continue;
    lost.push_back(index);
    if (lost.size() > 8) continue;
    const std::string quiet = FormatSeconds(absl::FromChrono(now - rank.heard));
    causes += Cat(causes.empty() ? "" : "; ", "rank ", index);
    if (rank.dropped) {
      causes += " has died (its connection closed)";
    } else if (rank.pulse.rank() != index) {
      causes += Cat(" has not reached rank 0 in ", quiet, " (check firewalls and the interface)");
    } else {
      causes += Cat(" is frozen or cut off (silent for ", quiet, ")");
    }
  }
  if (lost.empty()) return std::nullopt;
  return MakeVerdict(Aborted(causes, lost.size() > 8 ? Cat("; ", lost.size(), " in all") : ""),
                     lost);
}

v1::Verdict Judge::Explain(const v1::Pulse& troubled) const {
  v1::Verdict verdict = troubled.trouble();
  if (verdict.code() != static_cast<int>(absl::StatusCode::kDeadlineExceeded)) return verdict;
  std::vector<int> absent;
  std::vector<int> unfinished;
  for (int index = 0; index < ranks_.size(); ++index) {
    const v1::Pulse& pulse = ranks_[index].pulse;
    if (pulse.started() < troubled.trouble_call()) absent.push_back(index);
    if (pulse.finished() < troubled.trouble_call()) unfinished.push_back(index);
  }
  if (!absent.empty()) {
    *verdict.mutable_message() += Cat("; it waited for ", NameRanks(absent),
                                      ", alive but not yet at that call; raise the timeout if that "
                                      "is only slowness");
  } else if (!unfinished.empty()) {
    *verdict.mutable_message() += Cat("; still inside it: ", NameRanks(unfinished));
  }
  return verdict;
}

}  // namespace sluice::collective
