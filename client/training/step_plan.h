#pragma once

#include <memory>
#include <string>
#include <vector>

#include "client/call/client_state.h"
#include "client/call/destination.h"
#include "client/training/push.h"

namespace sluice {

// One training call, cut into a request for each server. It checks everything that a server would
// refuse, so that a bad gradient reaches none of them. Add gradients, then pulls, then lookups.
// Requires that the client knows the layouts, and that no kernel still writes to the inputs.
class StepPlan {
 public:
  StepPlan(internal::ClientState& client, Destination destination)
      : client_(client),
        destination_(std::move(destination)),
        requests_(client),
        costs_(client.servers()),
        slots_(client.servers()) {}

  absl::Status AddGradients(const std::vector<NamedVariable>& gradients);
  absl::Status AddPull(const std::string& name);
  absl::Status AddLookup(const RowLookup& lookup);

  // Call it once. A push that ends a step goes to every server.
  std::vector<Exchange> Requests(const v1::Train& settings);
  // What the gradients need on each server.
  const std::vector<PushCost>& costs() const { return costs_; }
  // Sets the results in the scope.
  absl::Status Deliver(const std::vector<Answer>& answers,
                       internal::Completion::Versions& versions);

 private:
  struct Output {
    std::string name;
    LoDTensor result;
    // The memory that the servers' answers fill. If `direct` is set, it is `result` itself.
    // Otherwise its rows are converted, expanded by `positions`, and copied to `result`.
    LoDTensor received;
    bool direct = false;
    std::vector<uint32_t> positions;
  };

  absl::Status AddDense(const v1::Placement& layout, const LoDTensor& gradient);
  absl::Status AddSparse(const v1::Placement& layout, const SelectedRows& gradient);
  absl::Status PlanLookup(const RowLookup& lookup);
  // Converts to the wire's dtype, and refuses what is not finite.
  absl::StatusOr<LoDTensor> ForWire(LoDTensor gradient) const;
  absl::StatusOr<Output*> AddOutput(const std::string& name, LoDTensor result, Dims received_dims,
                                    std::vector<uint32_t> positions);
  void AddGradientPart(int server, const v1::Placement& layout, Variable part);

  internal::ClientState& client_;
  const Destination destination_;
  internal::ByServer requests_;
  std::vector<PushCost> costs_;
  std::vector<std::vector<Buffer>> slots_;  // Where each value of each server's answer goes.
  std::vector<size_t> expected_;            // The number of values in each answer.
  std::vector<Output> outputs_;
};

}  // namespace sluice
