#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "client/call/operation.h"

namespace sluice {

// Repeats a read of parameters until all of its servers answer from the same synchronous step. They
// need not, for any reader but a trainer that takes part in the step. One attempt runs at a time.
class WholeStepReader : public std::enable_shared_from_this<WholeStepReader> {
 public:
  // Reads again, with that Request.at_step.
  using Again = std::function<void(uint64_t at_step)>;

  // For an attempt whose servers answered from these different steps. While the job moves, it reads
  // again at once, at a step that the job is about to reach. While a server stays behind, it waits.
  // It ends the operation if the job cannot go on, or at the deadline.
  void Retry(const OperationPtr& operation, uint64_t oldest, uint64_t newest, const Again& again);

 private:
  void WatchServers(const OperationPtr& operation, absl::Duration pause, const Again& again);
  // OK if it is worth waiting on.
  absl::Status Judge(const Operation& operation, const std::vector<Answer>& statuses,
                     absl::Duration heartbeat_timeout) const;

  uint64_t oldest_ = 0;
  uint64_t newest_ = 0;
  // The step that the last attempt asked for, or 0, and how far that was ahead of the job.
  uint64_t aimed_at_ = 0;
  uint64_t lead_ = 0;
};

}  // namespace sluice
