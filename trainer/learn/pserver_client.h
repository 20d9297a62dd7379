#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "trainer/learn/model.h"
#include "trainer/learn/setup.h"

namespace sluice::trainer {

// A trainer's client of the job's pservers, with what it learned on joining.
struct PserverClient {
  // Connects, finds the step from which this rank resumes, and declares what lives on the servers.
  // Before a job's first step, the servers get the rows that `initial` has.
  static absl::StatusOr<PserverClient> Join(const Setup& setup, const Model& initial);

  Client client;
  // Whether the servers take checkpoints.
  bool checkpoints = false;
  // The steps that this rank took before it joined.
  int64_t steps = 0;
};

}  // namespace sluice::trainer
