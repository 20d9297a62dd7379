#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/variable.h"

namespace sluice {

struct CheckpointValues {
  // Of its first file.
  std::string name;
  uint64_t step = 0;
  // Whole, and sorted by name. A table is SelectedRows, sorted by id.
  std::vector<NamedVariable> variables;
};

// The newest good checkpoint in `dir`, without optimizer state. Changes nothing there.
absl::StatusOr<CheckpointValues> ReadCheckpointValues(const std::string& dir);

}  // namespace sluice
