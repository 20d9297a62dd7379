#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "sluice/server.h"

// What follows from a server's options.
namespace sluice {

absl::Status CheckServerOptions(const ServerOptions& options);

// Whether the server answers reads from a folder that others save to.
inline bool FollowsCheckpoints(const ServerOptions& options) {
  return options.serve && options.trainers == 0;
}

// A plain store does not, whatever its mode.
inline bool TrainsSynchronously(const ServerOptions& options) {
  return options.trainers > 0 && options.mode == Mode::kSync;
}

// A plain store has no trainers, whatever rank a client gives.
inline bool IsTrainer(int rank, const ServerOptions& options) {
  return rank >= 0 && options.trainers > 0;
}

// The options' limit on memory, or else the default for this process.
uint64_t MemoryLimitOf(const ServerOptions& options);

// How many threads of each kind a server has for the network, for requests and for steps.
int ThreadsOfEachKind(const ServerOptions& options);

}  // namespace sluice
