#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cmd/trainer/data/dataset.h"
#include "sluice/client.h"
#include "sluice/job.h"

namespace sluice::trainer {

enum class Strategy {
  kServers,    // Everything lives on pservers.
  kAllReduce,  // Every replica holds everything.
  kHybrid,     // The embedding table on pservers, the dense layers on every replica.
};

enum class OptimizerKind { kSgd, kAdagrad, kAdam };

// What the flags say; main.cc explains each.
struct Options {
  std::string train;
  std::string test;
  data::ReadOptions read;

  int64_t embedding_dim = 8;
  std::vector<int64_t> hidden = {64, 32};
  OptimizerKind optimizer = OptimizerKind::kAdagrad;
  std::optional<double> lr;
  int64_t epochs = 3;
  std::optional<int64_t> steps;
  int64_t batch = 128;
  uint64_t seed = 0;

  std::optional<Strategy> strategy;
  bool cuda = false;
  int devices = 1;
  bool share_gpu = false;
  std::optional<int> threads;
  std::optional<int> readers;
  ClientOptions client;
  JobOptions job;
  bool insecure = false;

  std::string report;
  std::string save;
  std::string load;
  std::string predictions;
  std::string graph;
  std::string trace;
};

}  // namespace sluice::trainer
