#pragma once

#include <map>

#include "transport/cluster_watch.h"

namespace sluice {

// Which other servers this one takes to have failed. Thread-safe.
//
// Silence alone does not say who is cut off. So a server blames nobody unless it has lately heard
// from a client or another server, and unless it has itself been running. A wrong guess costs time
// and copies, but no write: the arbiter and the backups see to that.
class FailureView {
 public:
  FailureView(const ClusterWatch& watch, absl::Duration timeout)
      : watch_(watch), timeout_(timeout) {}

  // Call it far more often than the timeout.
  void NoteRunning();
  // A heartbeat has come from that server, or with 0 from a client.
  void NoteHeard(uint64_t server);

  bool may_blame() const;
  // Marks those that have failed, and marks `self` as up again once it is in touch with all that
  // are up.
  void UpdateStates(v1::ClusterMap& map, MapServer& self) const;

 private:
  // Something that happens again and again, and since when it has with no gap.
  struct Streak {
    Clock::time_point since;
    Clock::time_point last;
  };

  void Extend(Streak& streak) const;
  bool IsRecent(Clock::time_point time) const { return Since(time) < timeout_ / 2; }
  bool Answers(const MapServer& server) const;
  bool Calls(const MapServer& server) const;

  const ClusterWatch& watch_;
  const absl::Duration timeout_;

  mutable Mutex mutex_;
  Streak running_ ABSL_GUARDED_BY(mutex_);
  Streak heard_ ABSL_GUARDED_BY(mutex_);
  // By server, while that is recent.
  std::map<uint64_t, Clock::time_point> last_calls_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
