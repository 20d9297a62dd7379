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

// Forming the ring counts as the first call.
inline constexpr uint64_t kStartUpCall = 1;

// "start-up", or "call 3" for the user's third.
std::string NameCall(uint64_t call);

v1::Verdict MakeVerdict(const absl::Status& status, const std::vector<int>& lost_ranks = {});
// `rank` has ended its communicator after call `last`, and another rank has made a later one.
v1::Verdict LeftEarly(int rank, uint64_t last);

// The intervals that follow from a heartbeat timeout.
struct Rhythm {
  explicit Rhythm(absl::Duration heartbeat_timeout);

  // Silence this long means death.
  Clock::duration dead;
  // Between pulses.
  Clock::duration beat;
  // Silence this long takes the blame for a missed deadline.
  Clock::duration suspect;
};

// Rank 0's view of every rank, from which it decides whether the ring has failed and whose fault
// that is. One judge means that all ranks get the same answer, and so agree on who survives.
//
// The first sign of a failure is often a symptom: a rank sees a broken socket because another has
// died. So the judge waits a moment for more evidence, then picks the deepest cause.
class Judge {
 public:
  Judge(int world, Rhythm rhythm, Clock::time_point now);

  void Hear(v1::Pulse pulse, Clock::time_point now);
  // The rank's connection has closed.
  void Drop(int rank);
  // The judge itself was not running, so the silence up to `now` proves nothing.
  void Excuse(Clock::time_point now);

  v1::Ruling Rule(Clock::time_point now);
  // When Rule should be called again at the latest, apart from the beat.
  Deadline due() const { return due_; }

  const v1::Pulse& pulse(int rank) const { return ranks_[rank].pulse; }

 private:
  struct Rank {
    v1::Pulse pulse;
    Clock::time_point heard;
    bool dropped = false;
  };

  // A call, as the first rank to tell of it described it.
  struct Claim {
    int rank;
    std::string description;
  };

  void Compare(uint64_t call, const Claim& claim);
  std::optional<v1::Verdict> Decide(Clock::time_point now);
  std::optional<v1::Verdict> FindEarlyLeaver() const;
  // Names the ranks that are gone, or have been silent for longer than `silence`.
  std::optional<v1::Verdict> FindLost(Clock::time_point now, Clock::duration silence) const;
  v1::Verdict Explain(const v1::Pulse& troubled) const;

  const Rhythm rhythm_;
  std::vector<Rank> ranks_;
  std::map<uint64_t, Claim> claims_;  // For the calls that some rank has yet to begin.
  std::optional<v1::Verdict> disagreement_;
  std::optional<v1::Pulse> first_trouble_;
  Deadline due_ = Deadline::max();
  // A verdict keeps the earlier progress, so a wait that one rank has passed passes on all.
  v1::Ruling ruling_;
};

}  // namespace sluice::collective
