#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/optimizer.h"
#include "sluice/variable.h"

namespace sluice {

// What the manifests of a checkpoint say.
struct CheckpointSummary {
  struct File {
    std::string name;
    uint32_t format = 0;
    uint64_t bytes = 0;
    // The names of the files that it builds on, the newest first.
    std::vector<std::string> bases;
  };
  struct Trainer {
    uint64_t steps = 0;
    bool finished = false;
  };
  struct Item {
    VariableKind kind = VariableKind::kLoDTensor;
    DType dtype = DType::kFloat32;
    // For a table, the rows in these files and the width.
    Dims dims;
    bool trainable = false;
    // Absent for a parameter that was imported and is not declared yet.
    std::optional<Optimizer> optimizer;
  };

  uint64_t step = 0;
  uint32_t servers = 0;
  std::vector<File> files;
  // By rank, and by name.
  std::map<int, Trainer> trainers;
  std::map<std::string, Item> variables;
};

// Whether `path` is a folder, or a checkpoint's file by its name or by its first bytes.
bool IsCheckpointPath(const std::string& path);

// Describes one server's file, or the newest complete checkpoint of a folder. It reads no arrays,
// and so finds no damage in them.
absl::StatusOr<CheckpointSummary> SummarizeCheckpoint(const std::string& path);

}  // namespace sluice
