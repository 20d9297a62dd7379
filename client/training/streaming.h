#pragma once

#include <vector>

#include "client/training/step.h"

namespace sluice {

// Lets the servers answer the requests of `step` early, if that is safe and may pay. `destinations`
// are all the memory that its answers fill.
//
// An early answer may be wrong. So if a server then refuses the step or gives up on it, the tensors
// that it pulls in place get the servers' weights again before the operation ends.
void AllowEarlyAnswers(Operation& operation, const Step& step, std::vector<Buffer> destinations,
                       std::vector<Exchange>& exchanges);

}  // namespace sluice
