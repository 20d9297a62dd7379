#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "sluice/client.h"
#include "sluice/job.h"
#include "trainer/data/dataset.h"

namespace sluice::trainer {

enum class Strategy {
  kServers,    // Everything lives on pservers.
  kAllReduce,  // Every replica holds everything.
  kHybrid,     // The embedding table on pservers, the dense layers on every replica.
};

enum class OptimizerKind { kSgd, kAdagrad, kAdam };

inline constexpr int64_t kDefaultEmbeddingDim = 8;

struct CheckpointOptions {
  std::string dir;
  int64_t every = 0;
  int keep = 3;
  // The name of a checkpoint flag that was typed on the command line, as opposed to taken from the
  // environment. Errors mention it. Empty if there was none.
  std::string typed_flag;
};

// The values of the trainer's flags. cmd/trainer/main.cc explains each.
struct Options {
  double LearningRate() const {
    if (optimizer == OptimizerKind::kSgd) return lr.value_or(0.1);
    return lr.value_or(optimizer == OptimizerKind::kAdam ? 0.003 : 0.03);
  }

  std::vector<std::string> train;
  std::vector<std::string> test;
  data::ReadOptions read;

  std::string start_from;
  std::optional<int64_t> embedding_dim;
  std::optional<std::vector<int64_t>> hidden;
  OptimizerKind optimizer = OptimizerKind::kAdagrad;
  std::optional<double> lr;
  int64_t epochs = 3;
  std::optional<int64_t> steps;
  int64_t batch = 128;
  uint64_t seed = 0;

  std::optional<Strategy> strategy;
  bool cuda = false;
  int replicas = 1;
  bool share_gpu = false;
  std::optional<int> threads;
  std::optional<int> readers;
  ClientOptions client;
  JobOptions job;
  std::string listen;
  std::string interface;
  bool insecure = false;
  CheckpointOptions checkpoints;

  std::string report;
  std::string save;
  std::string load;
  std::string predictions;
  std::string graph;
  std::string trace;
};

}  // namespace sluice::trainer
