#pragma once

#include <span>

#include "collective/caller.h"

// Each of these checks a call's arguments, and allocates the outputs that are LoDTensor(). The
// plan refers to the arguments, so it must run while they last.
namespace sluice::collective {

using Inputs = std::span<const LoDTensor>;
using Outputs = std::span<LoDTensor>;

absl::StatusOr<Plan> PlanAllReduce(const Caller& caller, Inputs inputs, Outputs outputs,
                                   ReduceOp op);
absl::StatusOr<Plan> PlanBroadcast(const Caller& caller, Inputs inputs, Outputs outputs, int root);
absl::StatusOr<Plan> PlanAllGather(const Caller& caller, Inputs inputs, Outputs outputs);
absl::StatusOr<Plan> PlanReduceScatter(const Caller& caller, Inputs inputs, Outputs outputs,
                                       ReduceOp op);
absl::StatusOr<Plan> PlanSparseAllReduce(const Caller& caller, std::span<const SelectedRows> inputs,
                                         std::span<SelectedRows> outputs, SparseOptions options);

// For the plans' own use.

absl::Status CheckCounts(const Caller& caller, size_t inputs, size_t outputs);
// Whether `tensor` is where entry `index` of the places says.
absl::Status CheckPlace(const Caller& caller, size_t index, const LoDTensor& tensor,
                        const char* role);

inline int ReplicaCount(const Caller& caller) {
  return caller.options().world * static_cast<int>(caller.options().places.size());
}

}  // namespace sluice::collective
