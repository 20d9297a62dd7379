#pragma once

#include <cstdint>
#include <optional>
#include <ostream>

#include "absl/status/statusor.h"
#include "trainer/learn/learner.h"

namespace sluice::trainer {

struct LoopOptions {
  int64_t batch = 128;
  uint64_t seed = 0;
  int64_t epochs = 1;
  // If this is set, `epochs` is ignored.
  std::optional<int64_t> steps;
  int readers = 1;
  // Where progress lines go. If it is null, none are printed.
  std::ostream* progress = nullptr;
};

struct LoopResult {
  int64_t steps = 0;
  // The rate of all ranks together. The first step is left out, because it waits for the other
  // ranks and loads libraries.
  double samples_per_second = 0;
};

// Trains from step learner.steps() to the end. Every rank takes the same number of steps, with an
// empty batch where its rows run out.
absl::StatusOr<LoopResult> Train(Learner& learner, const data::Dataset& dataset,
                                 const LoopOptions& options);

}  // namespace sluice::trainer
