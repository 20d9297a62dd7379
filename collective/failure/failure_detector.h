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

// Returns "start-up", or a name such as "call 3" for the user's third call.
std::string NameCall(uint64_t call);

RingFailure MakeFailure(const absl::Status& status, const std::vector<int>& lost_ranks = {});
// Describes the failure in which `rank` closed its communicator after call `last`, while another
// rank made a later call.
RingFailure LeftEarly(int rank, uint64_t last);

// The intervals that follow from a heartbeat timeout.
struct HeartbeatConfig {
  explicit HeartbeatConfig(absl::Duration heartbeat_timeout);

  // A rank that is silent for this long counts as dead.
  Clock::duration timeout;
  // The time between heartbeats.
  Clock::duration interval;
  // When a call misses its deadline, a rank that has been silent for this long is named as the
  // cause.
  Clock::duration suspect_after;
};

// Runs on rank 0. From every rank's heartbeats, it decides whether the ring has failed and which
// ranks caused that. With a single detector all ranks get the same answer, and so agree on who
// survives. It does no I/O and reads no clock. Not thread-safe.
//
// The first sign of a failure is often a symptom: a rank sees a broken socket because another has
// died. So the detector waits a moment for more evidence, then picks the deepest cause.
class FailureDetector {
 public:
  FailureDetector(int world, HeartbeatConfig config, Clock::time_point now);

  void OnHeartbeat(Heartbeat heartbeat, Clock::time_point now);
  // Notes that the rank's connection has closed.
  void OnDisconnect(int rank);
  // Counts every rank as heard at `now`. Call it when this process was itself paused, because the
  // others' silence until then proves nothing.
  void ForgiveSilence(Clock::time_point now);

  // Returns how far all ranks have come, and the failure once there is one.
  RingStatus Evaluate(Clock::time_point now);
  // Evaluate should be called again by this time, even if no heartbeat is due.
  Deadline due() const { return due_; }

  const Heartbeat& heartbeat(int rank) const { return ranks_[rank].heartbeat; }

 private:
  struct Rank {
    Heartbeat heartbeat;
    Clock::time_point heard;
    bool dropped = false;
  };

  // A call, as the first rank to report it described it.
  struct ReportedCall {
    int rank;
    std::string description;
  };

  void Compare(uint64_t call, const ReportedCall& reported);
  std::optional<RingFailure> Decide(Clock::time_point now);
  std::optional<RingFailure> FindEarlyLeaver() const;
  // Returns a failure that names the ranks that are gone, or have been silent for longer than
  // `silence`, if there are any.
  std::optional<RingFailure> FindLost(Clock::time_point now, Clock::duration silence) const;
  // Returns the error that `reporter` carries. For a missed deadline, it adds which ranks were
  // late.
  RingFailure Explain(const Heartbeat& reporter) const;

  const HeartbeatConfig config_;
  std::vector<Rank> ranks_;
  std::map<uint64_t, ReportedCall>
      // Only calls that some rank has yet to begin are kept.
      reported_calls_;
  std::optional<RingFailure> disagreement_;
  std::optional<Heartbeat> first_error_;
  Deadline due_ = Deadline::max();
  // After a failure this keeps the progress that was announced before it, so a wait that has
  // succeeded on one rank succeeds on all.
  RingStatus ring_status_;
};

}  // namespace sluice::collective
