#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/suite/peer.h"
#include "sluice/client.h"

namespace sluice::bench {

// Medians of one run, in seconds.
struct Result {
  double seconds = 0;
  std::map<std::string, double> baselines;
  // Further figures, such as "p99_seconds".
  std::map<std::string, double> notes;
  // What one repetition moves, if a rate makes sense.
  uint64_t bytes = 0;
};

struct Setting {
  const Peer& peer;
  bool quick = false;
  // `servers`, `rank`, the token and `shared_memory` are set by each case.
  ClientOptions client;
};

struct Case {
  std::string name;
  bool needs_gpu = false;
  // Fails if any contender's result is wrong.
  std::function<absl::StatusOr<Result>(const Setting&)> run;
};

std::vector<Case> Cases();

}  // namespace sluice::bench
