#pragma once

#include <string>

#include "server/fluid/engine_adapter.h"

namespace sluice::fluid {

// Marks a parameter whose optimizer has counted one step more than Fluid's.
inline constexpr char kSkipFirstStepSuffix[] = "@SKIP_FIRST_STEP";

// As EngineAdapter::Get, but also knows the names that a Fluid program gives to optimizer state,
// which save_persistables asks for. docs/fluid.md lists the stored variables that define them.
absl::StatusOr<Variable> GetVariableOrState(EngineAdapter& adapter, const std::string& name);

}  // namespace sluice::fluid
