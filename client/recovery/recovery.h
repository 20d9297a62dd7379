#pragma once

#include "client/call/client_state.h"

namespace sluice {

// Lets a synchronous trainer into its job. If the servers are not all in one run, or disagree on
// this trainer's steps, it first has them return to a checkpoint. Any number of trainers may do so
// at once: the first server decides, and the others follow it.
absl::Status EnterRun(internal::ClientState& client);

}  // namespace sluice
