#pragma once

#include <string>
#include <vector>

#include "client/call/client_state.h"

namespace sluice {

// Client::Get.
Pending StartGet(internal::ClientState& client, std::vector<std::string> names, const Scope& into,
                 const GetOptions& options);

// Client::List, with each scope's kMetadataVariable too.
absl::StatusOr<std::vector<VariableInfo>> ListWithMetadata(Client& client,
                                                           const std::string& scope);

}  // namespace sluice
