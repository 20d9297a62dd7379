#pragma once

#include <string>
#include <vector>

#include "trainer/learn/options.h"

namespace sluice::trainer {

// How this process trains, as the flags and the job decide it.
struct Setup {
  Strategy strategy = Strategy::kAllReduce;
  Optimizer optimizer;
  std::vector<Place> places = {Place::Host()};
  int threads = 0;
  Job job;
  // The ranks' rendezvous uses the timeout and the credentials too.
  ClientOptions client;
  bool share_gpu = false;
  std::string listen;
  std::string interface;
  bool insecure = false;
  CheckpointOptions checkpoints;
  // Whether the job begins with the weights of an earlier one.
  bool starts_trained = false;
  // The text that DescribeSettings returns.
  std::string settings;
};

}  // namespace sluice::trainer
