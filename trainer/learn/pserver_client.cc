#include "trainer/learn/pserver_client.h"

#include <utility>

#include "client/status.h"
#include "core/resume_scope.h"
#include "core/status.h"
#include "trainer/learn/position.h"

namespace sluice::trainer {
namespace {

absl::Status CheckServersFit(const Setup& setup, const PserverClient& servers) {
  const bool sync = servers.client.mode() == Mode::kSync;
  const int expected = servers.client.trainers();
  if (expected != setup.job.world && (sync || expected == 0)) {
    return FailedPrecondition("the servers expect ", expected, " trainers but --world is ",
                              setup.job.world, "; start each pserver with --trainers ",
                              setup.job.world);
  }
  if (setup.strategy != Strategy::kHybrid) return absl::OkStatus();
  if (servers.checkpoints && !sync) {
    return FailedPrecondition("--strategy hybrid takes checkpoints only with --mode sync");
  }
  if (!servers.checkpoints && (!setup.checkpoints.dir.empty() || setup.checkpoints.every > 0)) {
    return FailedPrecondition("--strategy hybrid saves through the servers, which take no ",
                              "checkpoints; start each pserver with --checkpoint-dir");
  }
  return absl::OkStatus();
}

// Outside synchronous mode, the servers give a new trainer the others' step count. It has no
// position then, and starts from 0.
absl::StatusOr<int64_t> StepsTakenBefore(const Setup& setup, Client& client) {
  ASSIGN_OR_RETURN(const Progress progress, client.Resume());
  if (progress.position.empty() && (progress.steps == 0 || client.mode() != Mode::kSync)) return 0;
  return DecodePosition(progress.position, setup.settings);
}

absl::Status CheckSameJob(const Setup& setup, Client& client) {
  const std::string name = Cat(kResumeScope, "settings");
  if (setup.job.rank == 0) return client.Put({{name, TensorOfText(setup.settings)}}).Wait();
  const Scope scope;
  RETURN_IF_ERROR(client.Get({name}, scope, {.min_version = 1}).Wait());
  ASSIGN_OR_RETURN(const LoDTensor first, scope.Get<LoDTensor>(name));
  return CheckSameSettings(TextOfTensor(first), setup.settings, setup.job.rank);
}

}  // namespace

absl::StatusOr<PserverClient> PserverClient::Join(const Setup& setup, const Model& initial) {
  ClientOptions options = setup.client;
  options.servers = setup.job.servers;
  options.rank = setup.job.rank;
  options.local_state = setup.strategy == Strategy::kHybrid;
  ASSIGN_OR_RETURN(Client connected, Client::Connect(std::move(options)));
  PserverClient servers{std::move(connected)};
  Client& client = servers.client;
  ASSIGN_OR_RETURN(const std::vector<v1::ServerStatus> statuses, FetchStatus(client));
  servers.checkpoints = statuses.front().has_checkpoints();
  RETURN_IF_ERROR(CheckServersFit(setup, servers));
  ASSIGN_OR_RETURN(servers.steps, StepsTakenBefore(setup, client));
  if (client.mode() == Mode::kSync && servers.steps == 0)
    RETURN_IF_ERROR(CheckSameJob(setup, client));
  RETURN_IF_ERROR(
      client.DeclareTable(kTable, ServerTableOptions(initial.architecture, setup.optimizer)));
  if (setup.strategy == Strategy::kHybrid) return servers;
  for (const Parameter& parameter : initial.dense) {
    RETURN_IF_ERROR(client.Declare(parameter.name, parameter.value, setup.optimizer));
  }
  return servers;
}

}  // namespace sluice::trainer
