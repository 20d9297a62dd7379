#pragma once

#include "client/call/client_state.h"

namespace sluice {

// Leads the three rounds by which the servers free the uploads that nobody can read any more, in
// the background. Does nothing if a Review is under way. If it fails, the server asks again.
void StartReview(internal::ClientState& client);

}  // namespace sluice
