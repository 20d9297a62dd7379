#pragma once

#include <optional>

#include "client/tables/exported.h"

namespace sluice {

// Writes the state_dict of a model that sluice.torch has trained, from all of the job's `weights`.
// python/sluice/torch/_record.py describes what that leaves on the servers. `model` counts the
// job's models from 1, and is needed if there are several.
absl::StatusOr<std::vector<VariableInfo>> WriteTorchExport(const std::string& path,
                                                           const Weights& weights,
                                                           std::optional<int> model);

}  // namespace sluice
