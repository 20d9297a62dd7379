#pragma once

#include <functional>
#include <string>
#include <vector>

#include "bench/suite/suite.h"

namespace sluice::bench {

using Work = std::function<absl::Status()>;

struct Contender {
  // "" is Sluice.
  std::string name;
  Work work;
  // Timed repetitions in each round. The first round, and any of several, begins with a warm-up.
  int repeats = 1;
  // If set, the result notes its "page_faults" for each repetition of the last round.
  const Peer* server = nullptr;
};

absl::StatusOr<double> SecondsOf(const Work& work);

// Lets the contenders take turns, so that a noisy moment hits all of them, and gives the medians.
// `own_times` receives Sluice's times, sorted.
absl::StatusOr<Result> Race(int rounds, const std::vector<Contender>& contenders,
                            std::vector<double>* own_times = nullptr);

}  // namespace sluice::bench
