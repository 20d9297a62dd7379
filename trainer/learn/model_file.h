#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/learn/model.h"

namespace sluice::trainer {

// Returns 16 hex digits: a hash of all parameters, in the order of their names and ids.
std::string Digest(const Model& model);

// A model is saved as a safetensors file, which holds all that scoring needs.
absl::Status SaveModel(const Model& model, const std::string& path);
absl::StatusOr<Model> LoadModel(const std::string& path);

// The variables that a checkpoint needs, besides the weights, for LoadCheckpointModel to read it.
std::vector<NamedVariable> ArchitectureForCheckpoints(const Architecture& architecture);
// Reads the newest good checkpoint of a job of any strategy, and changes nothing in `dir`.
absl::StatusOr<Model> LoadCheckpointModel(const std::string& dir);

// Replaces the file whole or not at all.
absl::Status WriteText(const std::string& path, std::string text);

}  // namespace sluice::trainer
