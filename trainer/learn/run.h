#pragma once

#include <ostream>

#include "absl/status/status.h"
#include "trainer/learn/options.h"
#include "trainer/learn/stop_request.h"

namespace sluice::trainer {

// Trains or loads a model; then rank 0 scores it and writes the files that `options` ask for.
absl::Status RunTrainer(const Options& options, StopRequest& stop, std::ostream& out);

}  // namespace sluice::trainer
