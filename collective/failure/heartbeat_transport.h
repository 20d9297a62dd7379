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

// Carries one rank's heartbeats to the failure detector on rank 0, and the ring's status back. It
// never blocks. Not thread-safe.
class HeartbeatTransport {
 public:
  virtual ~HeartbeatTransport() = default;

  // Reads what has arrived, sends `heartbeat` if it is `urgent` or due, and returns the latest
  // status. On rank 0, a failure has been sent to the other ranks by the time it is returned.
  virtual RingStatus Exchange(const Heartbeat& heartbeat, bool urgent) = 0;

  // Appends the sockets to poll, and returns the time at which Exchange is due even without an
  // event.
  virtual Deadline Prepare(std::vector<pollfd>& events) const = 0;
};

// Returns rank 0's end, which accepts the other ranks' connections and runs the failure detector.
std::unique_ptr<HeartbeatTransport> NewHeartbeatServer(ListeningSocket listener, uint64_t secret,
                                                       int world, HeartbeatConfig config);

// Returns the end of any other rank, which connects to rank 0.
absl::StatusOr<std::unique_ptr<HeartbeatTransport>> ConnectHeartbeatClient(
    const BootstrapInfo& bootstrap, HeartbeatConfig config);

}  // namespace sluice::collective
