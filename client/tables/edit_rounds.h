#pragma once

#include <functional>
#include <vector>

#include "client/call/client_state.h"

namespace sluice {

// Sees the servers' answers to RESERVE. An error cancels the edit.
using EditCheck = std::function<absl::Status(const std::vector<Answer>&)>;

// Applies an edit on all of the servers that have an exchange, or on none, after this client's
// earlier training calls. In a synchronous job, all apply it after the same step. Blocks.
absl::Status RunEdit(internal::ClientState& client, const char* verb,
                     const std::vector<Exchange>& exchanges, const EditCheck& check = nullptr);

}  // namespace sluice
