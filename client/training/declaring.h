#pragma once

#include <vector>

#include "client/call/client_state.h"

namespace sluice {

// `declare` for each server that holds a part of the dense parameter, with that part of `values` if
// `gives_values`. A parameter that was restored or imported keeps the parts that it has.
absl::StatusOr<std::vector<Exchange>> DeclareParts(internal::ClientState& client,
                                                   v1::Declare declare, const LoDTensor& values,
                                                   bool gives_values);

// Each server gets at most `elements` of the parameter, or a share of a table if that is 0.
absl::Status SendDeclaration(internal::ClientState& client, std::vector<Exchange> exchanges,
                             uint64_t elements);

}  // namespace sluice
