#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "cluster/rendezvous_rules.h"
#include "collective/failure/failure_detector.h"
#include "collective/socket.h"

namespace sluice::collective {

// One rank's end of the connections to the judge. It never blocks. Not thread-safe.
class HeartbeatTransport {
 public:
  virtual ~HeartbeatTransport() = default;

  // Reads what has arrived, passes on `pulse` if it is `urgent` or due, and returns the latest
  // ruling. A verdict has been sent to the other ranks by the time it is returned.
  virtual RingStatus Exchange(const Heartbeat& heartbeat, bool urgent) = 0;

  // Appends what to wait for, and returns when Exchange is due anyway.
  virtual Deadline Prepare(std::vector<pollfd>& events) const = 0;
};

// For rank 0, which is the judge.
std::unique_ptr<HeartbeatTransport> NewHeartbeatServer(ListeningSocket listener, uint64_t secret,
                                                       int world, HeartbeatConfig config);

// For the other ranks.
absl::StatusOr<std::unique_ptr<HeartbeatTransport>> ConnectHeartbeatClient(
    const BootstrapInfo& bootstrap, HeartbeatConfig config);

}  // namespace sluice::collective
