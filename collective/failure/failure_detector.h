#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "core/thread/mutex.h"
#include "proto/rendezvous.pb.h"

namespace sluice::collective {

// The messages between rank 0 and the others. Their names in rendezvous.proto are released.
using Heartbeat = v1::Pulse;
using RingStatus = v1::Ruling;
using RingFailure = v1::Verdict;

// Forming the ring counts as the first call.
inline constexpr uint64_t kStartUpCall = 1;

// "start-up", or "call 3" for the user's third.
std::string NameCall(uint64_t call);

RingFailure MakeFailure(const absl::Status& status, const std::vector<int>& lost_ranks = {});
// `rank` has ended its communicator after call `last`, and another rank has made a later one.
RingFailure LeftEarly(int rank, uint64_t last);

// The intervals that follow from a heartbeat timeout.
struct HeartbeatConfig {
  explicit HeartbeatConfig(absl::Duration heartbeat_timeout);

  // Silence this long means death.
  Clock::duration timeout;
  // Between pulses.
  Clock::duration interval;
  // Silence this long takes the blame for a missed deadline.
  Clock::duration suspect_after;
};

// Rank 0's view of every rank, from which it decides whether the ring has failed and whose fault
// that is. One judge means that all ranks get the same answer, and so agree on who survives.
//
// The first sign of a failure is often a symptom: a rank sees a broken socket because another has
// died. So the judge waits a moment for more evidence, then picks the deepest cause.
class FailureDetector {
 public:
  FailureDetector(int world, HeartbeatConfig config, Clock::time_point now);

  void OnHeartbeat(Heartbeat heartbeat, Clock::time_point now);
  // The rank's connection has closed.
  void OnDisconnect(int rank);
  // The judge itself was not running, so the silence up to `now` proves nothing.
  void ForgiveSilence(Clock::time_point now);

  RingStatus Evaluate(Clock::time_point now);
  // When Rule should be called again at the latest, apart from the beat.
  Deadline due() const { return due_; }

  const Heartbeat& heartbeat(int rank) const { return ranks_[rank].heartbeat; }

 private:
  struct Rank {
    Heartbeat heartbeat;
    Clock::time_point heard;
    bool dropped = false;
  };

  // A call, as the first rank to tell of it described it.
  struct ReportedCall {
    int rank;
    std::string description;
  };

  void Compare(uint64_t call, const ReportedCall& reported);
  std::optional<RingFailure> Decide(Clock::time_point now);
  std::optional<RingFailure> FindEarlyLeaver() const;
  // Names the ranks that are gone, or have been silent for longer than `silence`.
  std::optional<RingFailure> FindLost(Clock::time_point now, Clock::duration silence) const;
  RingFailure Explain(const Heartbeat& reporter) const;

  const HeartbeatConfig config_;
  std::vector<Rank> ranks_;
  std::map<uint64_t, ReportedCall>
      reported_calls_;  // For the calls that some rank has yet to begin.
  std::optional<RingFailure> disagreement_;
  std::optional<Heartbeat> first_error_;
  Deadline due_ = Deadline::max();
  // A verdict keeps the earlier progress, so a wait that one rank has passed passes on all.
  RingStatus ring_status_;
};

}  // namespace sluice::collective
