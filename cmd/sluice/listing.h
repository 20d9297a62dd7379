#pragma once

#include <string>
#include <vector>

#include "sluice/client.h"

namespace sluice {

// The variable's kind, dtype and dims. For SelectedRows, those of the values.
VariableInfo InfoOf(const NamedVariable& variable);

// Prints a table, or a JSON list of {name, kind, dtype, dims}. Variables on a server also show
// their version.
void PrintVariables(const std::vector<VariableInfo>& variables, bool json);

}  // namespace sluice
