#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "client/call/client_state.h"
#include "client/training/early_lookup.h"
#include "client/training/gradient_parts.h"
#include "client/training/push.h"

namespace sluice {

// One call of Push, Pull or PushPull: gradients to apply, and then values to read.
struct Step {
  Destination destination() const {
    return {into, options.place, options.in_place, never_replaces};
  }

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
  // See Destination::ForRows.
  bool never_replaces = false;

  // The rest is not for a trainer in geo mode.
  std::vector<BagGradient> bag_gradients;
  // The lookups of `reads` that the servers pool, by their index.
  std::map<size_t, Bags> bags;
  // If not null, the reads are early lookups, which go here.
  std::shared_ptr<std::vector<EarlyLookupPtr>> leaves_early;
  // What such a step has left, to be brought up to date.
  std::vector<EarlyLookupPtr> completes_early;
  // Spares asking first whether anything has changed.
  bool expects_changes = false;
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
