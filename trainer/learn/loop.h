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
  // Takes the place of `epochs`.
  std::optional<int64_t> steps;
  int readers = 1;
  // May be null.
  std::ostream* progress = nullptr;
};

struct LoopResult {
  int64_t steps = 0;
  // Of all ranks. The first step is left out, because it waits for the others and loads libraries.
  double samples_per_second = 0;
};

// Goes on from learner.steps(). Every rank takes the same number of steps, with an empty batch
// where its rows run out.
absl::StatusOr<LoopResult> Train(Learner& learner, const data::Dataset& dataset,
                                 const LoopOptions& options);

}  // namespace sluice::trainer
