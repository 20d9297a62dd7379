#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "sluice/optimizer.h"
#include "sluice/variable.h"

namespace sluice {

// One term of a step's sum.
struct Gradient {
  // A host LoDTensor or SelectedRows of float32, float16 or bfloat16.
  Variable value;
  float weight = 1;
};

// Whether a float32, float16 or bfloat16 tensor is free of NaN and infinity. True for other dtypes.
bool AllFinite(const LoDTensor& host_tensor);

// Converts among float32, float16 and bfloat16, rounding to nearest even, and keeps dims and LoD.
// A tensor that already has the dtype is returned as it is.
absl::StatusOr<LoDTensor> ConvertFloats(const LoDTensor& host_tensor, DType to);

// Refuses settings that would make weights NaN, naming the setting.
absl::Status CheckOptimizer(const Optimizer& optimizer);

// "adam(lr=0.001, beta1=0.9, ...)"
std::string Describe(const Optimizer& optimizer);

}  // namespace sluice
