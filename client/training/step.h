#pragma once

#include <string>
#include <vector>

#include "client/call/client_state.h"
#include "client/training/push.h"

namespace sluice {

// One call of Push, Pull or PushPull: gradients to apply, and then values to read.
struct Step {
  // False for a call that only reads.
  bool pushes = false;
  std::vector<NamedVariable> gradients;
  Reads reads;
  Scope into;
  StepOptions options;
  // In geo mode, this sends the step to the servers instead of to the trainer's copies.
  bool skips_geo = false;
  // May be null.
  PushRefusal refused;
};

// The parameters and tables that it reads.
std::vector<std::string> ReadNames(const Step& step);

// Queues `step` behind this client's earlier training calls.
Pending StartStep(internal::ClientState& client, Step step);

// Takes back what this synchronous trainer has pushed of its open step, on every server. Blocks.
absl::Status Withdraw(internal::ClientState& client, v1::Train::Withdrawal what);

// Asks the servers for the layout (the shape and the placement) of each named parameter that this
// client does not know yet. With `wait` it waits for them to be declared. Blocks, unless
// `operation` ends.
absl::Status FetchLayouts(Operation& operation, const std::vector<std::string>& names, bool wait);

// Asks for a parameter's layout as it is now. Null if there is no such parameter.
absl::StatusOr<internal::ClientState::Layout> LocateParameter(internal::ClientState& client,
                                                              const std::string& name);

}  // namespace sluice
