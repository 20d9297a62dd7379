#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "sluice/client.h"

namespace sluice {

// The variable's kind, dtype and dims. For SelectedRows, those of the values.
VariableInfo InfoOf(const NamedVariable& variable);

// Prints a table, or a JSON list of {name, kind, dtype, dims}. Variables on a server also show
// their version.
void PrintVariables(const std::vector<VariableInfo>& variables, bool json);

// The parts of that.
nlohmann::ordered_json JsonOf(const VariableInfo& variable);
void PrintJsonLine(const nlohmann::ordered_json& json);
void PrintVariableTable(const std::vector<VariableInfo>& variables, const std::string& heading,
                        absl::FunctionRef<std::string(const VariableInfo&)> last_column);

}  // namespace sluice
