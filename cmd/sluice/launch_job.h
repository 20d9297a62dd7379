#pragma once

#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cmd/sluice/launch_children.h"

namespace sluice::launch {

struct Plan {
  int servers = 1;
  int trainers = 1;
  int max_restarts = 0;
  // How long a trainer, and then a server, has between SIGTERM and SIGKILL.
  absl::Duration trainer_grace = absl::Seconds(10);
  absl::Duration server_grace = absl::Seconds(20);
  // Each attempt adds the server's address and port file.
  std::vector<std::string> server_command;
  std::vector<std::string> trainer_command;
  // For servers and trainers alike.
  Variables variables;
};

// Runs the job to its end, inside RunGuarded. Returns 0, the status of the process that failed, or
// 128 plus the signal that stopped the launcher.
int RunPlan(const Plan& plan);

}  // namespace sluice::launch
