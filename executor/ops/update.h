#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "executor/ops/kernels.h"
#include "sluice/optimizer.h"
#include "sluice/program.h"

// Optimizers that run beside the model: plain Sgd, Adagrad and Adam.
namespace sluice::ops {

// The rule for a step, counting from 1. Fails for other optimizers, and for their options.
absl::StatusOr<Rule> RuleOf(const Optimizer& optimizer, int64_t step);
// The same for the step in an int64 input on the host.
absl::StatusOr<Rule> RuleAtInput(const Optimizer& optimizer, const OpContext& context, int input);

// The variable with a parameter's optimizer state, float32 [Rule::kind, elements].
inline std::string StateOf(const std::string& parameter) { return parameter + "@STATE"; }

// For the start-up program, after the parameter is set.
Op ZeroState(const std::string& parameter, const Optimizer& optimizer);

// Applies GradientOf(parameter) in place.
Op Update(const std::string& parameter, const Optimizer& optimizer, const std::string& step);

}  // namespace sluice::ops
