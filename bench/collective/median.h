#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "core/status.h"

namespace sluice {

using TimedRun = std::function<absl::StatusOr<absl::Duration>()>;

// The median seconds of each run. They take turns, so that noise falls on all of them alike.
inline absl::StatusOr<std::vector<double>> MediansInTurn(const std::vector<TimedRun>& runs,
                                                         int rounds) {
  std::vector<std::vector<double>> samples(runs.size());
  for (int round = -2; round < rounds; ++round) {
    for (size_t turn = 0; turn < runs.size(); ++turn) {
      const size_t i = round % 2 == 0 ? turn : runs.size() - 1 - turn;
      ASSIGN_OR_RETURN(const absl::Duration time, runs[i]());
      if (round >= 0) samples[i].push_back(absl::ToDoubleSeconds(time));
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::sort(times.begin(), times.end());
    medians.push_back(times[times.size() / 2]);
  }
  return medians;
}

}  // namespace sluice
