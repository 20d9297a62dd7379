#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

struct CheckpointValues {
  // The name of the checkpoint's first file.
  std::string name;
  uint64_t step = 0;
  // Only their names.
  std::vector<std::string> variables;
};

// Stands in for release 1's private function, by running `sluice export`.
absl::StatusOr<CheckpointValues> ReadCheckpointValues(const std::string& dir);

}  // namespace sluice
