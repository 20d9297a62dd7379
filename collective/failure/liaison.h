#pragma once

#include <poll.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "collective/bootstrap/socket.h"
#include "collective/failure/judge.h"

namespace sluice::collective {

// One rank's end of the connections to the judge. It never blocks. Not thread-safe.
class Liaison {
 public:
  virtual ~Liaison() = default;

  // Reads what has arrived, passes on `pulse` if it is `urgent` or due, and returns the latest
  // ruling. A verdict has been sent to the other ranks by the time it is returned.
  virtual v1::Ruling Exchange(const v1::Pulse& pulse, bool urgent) = 0;

  // Appends what to wait for, and returns when Exchange is due anyway.
  virtual Deadline Prepare(std::vector<pollfd>& events) const = 0;
};

// For rank 0, which is the judge.
std::unique_ptr<Liaison> HostJudge(Listener listener, uint64_t secret, int world, Rhythm rhythm);

// For the other ranks.
absl::StatusOr<std::unique_ptr<Liaison>> DialJudge(const v1::Invitation& invitation, Rhythm rhythm);

}  // namespace sluice::collective
