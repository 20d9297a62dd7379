#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "trainer/learn/model.h"

namespace sluice::trainer {

// Returns 16 hex digits: a hash of all parameters, in the order of their names and ids.
std::string Digest(const Model& model);

// A model is saved as a safetensors file, which holds all that scoring needs.
absl::Status SaveModel(const Model& model, const std::string& path);
absl::StatusOr<Model> LoadModel(const std::string& path);

// Replaces the file whole or not at all.
absl::Status WriteText(const std::string& path, std::string text);

}  // namespace sluice::trainer
