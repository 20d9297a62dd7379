#pragma once

#include "client/call/client_state.h"

namespace sluice {

// Lets a synchronous trainer into its job. A run is one stretch of the job, from its start or from
// a checkpoint. If the servers are not all in one run, or disagree on this trainer's steps, they
// are first made to return to a checkpoint. Any number of trainers may do this at once: the first
// server chooses the checkpoint, and the others follow it.
absl::Status EnterRun(internal::ClientState& client);

}  // namespace sluice
