#pragma once

#include <string>
#include <vector>

#include "serde/files/weights_writer.h"
#include "sluice/client.h"

namespace sluice {

// Writes `weights` without the state that trainers keep for resuming, and returns the file's
// tensors.
absl::StatusOr<std::vector<VariableInfo>> WriteExport(const std::string& path, Weights weights);

}  // namespace sluice
