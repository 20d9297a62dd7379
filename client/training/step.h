#pragma once

#include <string>
#include <vector>

#include "client/call/client_state.h"

namespace sluice {

// A push, then reads, as the servers see them.
struct Step {
  // False for a call that only reads.
  bool pushes = false;
  std::vector<NamedVariable> gradients;
  Reads reads;
  Scope into;
  StepOptions options;
  // In geo mode: goes to the servers, not to the trainer's copies.
  bool skips_geo = false;
};

// Queues `step` behind this client's earlier training calls.
Pending StartStep(internal::ClientState& client, Step step);

// Asks the servers about the parameters that this client has not met yet. With `wait` it waits for
// them to be declared. Blocks, unless `operation` ends.
absl::Status FetchLayouts(Operation& operation, const std::vector<std::string>& names, bool wait);

}  // namespace sluice
