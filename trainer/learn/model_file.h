#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "trainer/learn/model.h"

namespace sluice::trainer {

// 16 hex digits: a hash of all parameters, in name and id order.
std::string Digest(const Model& model);

// A safetensors file that holds all that scoring needs.
absl::Status SaveModel(const Model& model, const std::string& path);
absl::StatusOr<Model> LoadModel(const std::string& path);

// Replaces the file whole or not at all.
absl::Status WriteText(const std::string& path, std::string text);

}  // namespace sluice::trainer
