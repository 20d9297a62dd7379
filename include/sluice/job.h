#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sluice {

// This process's place in a distributed job. An endpoint is HOST:PORT, or [IPV6]:PORT.
struct Job {
  int rank = 0;
  int world = 1;
  // The rank among this host's trainers, which usually picks the GPU.
  int local_rank = 0;
  // The parameter servers. Empty if the job has none.
  std::vector<std::string> servers;
  // Every trainer's endpoint, by rank. Empty if the launcher gives none.
  std::vector<std::string> endpoints;
  // Where the others reach this process. May be empty.
  std::string endpoint;
  // Where rank 0 can host a rendezvous in a job with no servers. May be empty.
  std::string coordinator;
  // The same in all processes of a job. May be empty.
  std::string id;
  // How many times the launcher has restarted the job.
  int restart = 0;
  // Whether `restart` counts only this host's failures, as torchrun's does in a job of several
  // hosts. The ranks may then disagree on it.
  bool restart_is_per_host = false;
};

// What the program was told directly, as by flags. Whatever is set here wins.
struct JobOptions {
  std::optional<int> rank;
  std::optional<int> world;
  std::optional<int> local_rank;
  std::vector<std::string> servers;
  std::vector<std::string> endpoints;
  std::string endpoint;
  std::string coordinator;
  std::string id;
  // Read in place of the process's environment.
  std::optional<std::map<std::string, std::string>> environment;
};

// Completes `options` from the variables that `sluice launch`, Paddle, torchrun, Open MPI, Slurm
// and Kubernetes indexed Jobs set. With none of them, the job is this process alone. Settings that
// conflict give INVALID_ARGUMENT, naming both.
absl::StatusOr<Job> FindJob(const JobOptions& options = {});

}  // namespace sluice
