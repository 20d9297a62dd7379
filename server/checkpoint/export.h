#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "serde/files/weights_writer.h"
#include "sluice/variable.h"

namespace sluice {

struct CheckpointWeights {
  // Of its first file.
  std::string name;
  uint64_t step = 0;
  // Tables wait in a scratch file, and everything else is whole and in memory.
  Weights variables;
};

// The newest good checkpoint in `dir`, without optimizer state. Changes nothing there. The scratch
// file is where files::OpenScratchFile puts it for `output`. `names` choose as in NameFilter.
absl::StatusOr<CheckpointWeights> ReadCheckpointWeights(const std::string& dir,
                                                        const std::string& output,
                                                        const std::vector<std::string>& names = {});

struct CheckpointValues {
  // Of its first file.
  std::string name;
  uint64_t step = 0;
  // Whole, and sorted by name. A table is SelectedRows, sorted by id.
  std::vector<NamedVariable> variables;
};

// As ReadCheckpointWeights, but with the tables in memory too.
absl::StatusOr<CheckpointValues> ReadCheckpointValues(const std::string& dir);

}  // namespace sluice
