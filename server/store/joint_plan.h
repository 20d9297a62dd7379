#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "transport/messages/published.h"

namespace sluice {

// How the slices of several writers make up one version.
struct JointPlan {
  Placements variables;
  // For each writer, the indexes of its offers that an earlier writer has made too.
  std::vector<std::vector<uint32_t>> skipped;
};

// `offers` are in the writers' order. Fails unless they agree on each variable, and have each of
// its elements once.
absl::StatusOr<JointPlan> PlanJointVersion(std::span<const v1::Join* const> offers);

}  // namespace sluice
