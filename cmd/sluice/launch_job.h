#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cmd/sluice/launch_children.h"
#include "core/endpoint.h"

namespace sluice::launch {

// The processes that `sluice launch` starts, and how it stops and restarts them.
struct LaunchPlan {
  int servers = 1;
  int trainers = 1;
  int max_restarts = 0;
  // How long a trainer, and then a server, has between SIGTERM and SIGKILL.
  absl::Duration trainer_grace = absl::Seconds(10);
  absl::Duration server_grace = absl::Seconds(20);
  // How long a trainer has when it is the user who stops the job.
  absl::Duration interrupted_trainer_grace = trainer_grace;
  // Each attempt adds the server's addresses, index and port file.
  std::vector<std::string> server_command;
  // The servers then keep their ports, also from one attempt to the next.
  bool in_cluster = false;
  // A server that fails is started again, and the job goes on meanwhile.
  bool has_backups = false;
  // The launcher makes the folder for `--cluster`.
  bool needs_cluster_folder = false;
  // The first server's metrics address. Port 0 lets each server pick its own.
  std::optional<HostPort> metrics;
  // If not empty, runs before an interrupted job is stopped, with SLUICE_SERVERS set.
  std::vector<std::string> checkpoint_command;
  std::vector<std::string> trainer_command;
  // Environment variables for both servers and trainers.
  Variables variables;
};

// Runs the job to its end, inside RunGuarded. Returns 0, the status of the process that failed, or
// 128 plus the signal that stopped the launcher.
int RunPlan(const LaunchPlan& plan);

}  // namespace sluice::launch
