#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/training/row_routing.h"

namespace sluice {

// The gradient of a pooled lookup, which the servers spread over the ids.
struct BagGradient {
  std::string name;
  // int64, in host memory.
  LoDTensor ids;
  Bags bags;
  // One for each bag.
  LoDTensor rows;
};

// What one server gets of a gradient.
struct GradientPart {
  int server = 0;
  Variable value;
  // With these, `value` has a row for each bag.
  std::optional<RoutedBags> bags;
  // It may hold NaN or infinity, so the server may refuse it.
  bool unchecked = false;
};

// Both check everything that a server would refuse, unless there is only one server or the
// parts say so. They require that no kernel still writes to the gradient.
absl::StatusOr<std::vector<GradientPart>> CutGradient(internal::ClientState& client,
                                                      const v1::Placement& layout,
                                                      const Variable& gradient);
absl::StatusOr<std::vector<GradientPart>> CutGradient(internal::ClientState& client,
                                                      const v1::Placement& layout,
                                                      const BagGradient& gradient);

// About how many bytes CutGradient reads.
uint64_t WorkOfCutting(const internal::ClientState& client, const Variable& gradient);

}  // namespace sluice
