#pragma once

#include <span>

#include "collective/call_runner.h"

// Each of these checks a call's arguments, and allocates the outputs that are LoDTensor(). The
// plan refers to the arguments, so it must run while they last.
namespace sluice::collective {

using Inputs = std::span<const LoDTensor>;
using Outputs = std::span<LoDTensor>;

absl::StatusOr<Plan> PlanAllReduce(const CallRunner& runner, Inputs inputs, Outputs outputs,
                                   ReduceOp op);
absl::StatusOr<Plan> PlanBroadcast(const CallRunner& runner, Inputs inputs, Outputs outputs,
                                   int root);
absl::StatusOr<Plan> PlanAllGather(const CallRunner& runner, Inputs inputs, Outputs outputs);
absl::StatusOr<Plan> PlanReduceScatter(const CallRunner& runner, Inputs inputs, Outputs outputs,
                                       ReduceOp op);
absl::StatusOr<Plan> PlanSparseAllReduce(const CallRunner& runner,
                                         std::span<const SelectedRows> inputs,
                                         std::span<SelectedRows> outputs, SparseOptions options);

// The rest is shared by the dense and the sparse plans.

absl::Status CheckCounts(const CallRunner& runner, size_t inputs, size_t outputs);
// Checks that `tensor` is in the communicator's place number `index`. `role` names it in the error.
absl::Status CheckPlace(const CallRunner& runner, size_t index, const LoDTensor& tensor,
                        const char* role);

inline int ReplicaCount(const CallRunner& runner) {
  return runner.options().world * static_cast<int>(runner.options().places.size());
}

}  // namespace sluice::collective
