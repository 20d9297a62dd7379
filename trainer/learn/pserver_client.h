#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "trainer/learn/model.h"
#include "trainer/learn/setup.h"

namespace sluice::trainer {

// A trainer's place on the job's pservers.
struct PserverClient {
  // Finds where this rank goes on from, and declares what lives on the servers.
  static absl::StatusOr<PserverClient> Join(const Setup& setup, const Model& initial);

  Client client;
  // Whether the servers take any.
  bool checkpoints = false;
  // Those that this rank has taken before.
  int64_t steps = 0;
};

}  // namespace sluice::trainer
