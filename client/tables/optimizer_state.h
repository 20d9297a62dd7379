#pragma once

#include <optional>
#include <string>
#include <vector>

#include "client/call/client_state.h"

// Reads and sets a parameter's arrays one by one. Array 0 is its values, and those of its
// optimizer's state follow, each float32 [rows, n]. In geo mode the servers' state is not the one
// that trains.
namespace sluice {

struct StateArray {
  // A dense parameter's parts in order, or batches of a table's rows.
  std::vector<Variable> pieces;
  // That the optimizer has taken.
  uint64_t steps = 0;
};

// Requires an `array` from 1 on.
absl::StatusOr<StateArray> ReadStateArray(internal::ClientState& client, const std::string& name,
                                          uint32_t array);

// As Client::SetRows. With an `array`, only that changes.
absl::Status SetArrayOfRows(internal::ClientState& client, const std::string& table,
                            const LoDTensor& ids, const LoDTensor& values,
                            std::optional<uint32_t> array);
// As Client::SetParameter.
absl::Status SetArrayOfParameter(internal::ClientState& client, const std::string& name,
                                 const LoDTensor& value, uint32_t array);
// As Client::SetOptimizer. With `restart_at`, the state starts afresh, but counts as having taken
// that many steps.
absl::Status ChangeOptimizer(internal::ClientState& client, const Optimizer& optimizer,
                             const std::vector<std::string>& names,
                             std::optional<uint64_t> restart_at);

}  // namespace sluice
