#include "trainer/learn/pserver_client.h"

#include <algorithm>
#include <utility>

#include "client/status.h"
#include "core/resume_scope.h"
#include "core/status.h"
#include "trainer/learn/model_file.h"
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

// Rank 0 stores its settings here before its first step.
std::string SettingsName() { return Cat(kResumeScope, "settings"); }
// This variable exists once the servers hold all the weights of --start-from.
std::string LoadedName() { return Cat(kResumeScope, "loaded"); }

// Returns "" if the variable does not exist, unless `options` wait for it.
absl::StatusOr<std::string> StoredText(Client& client, const std::string& name,
                                       const GetOptions& options = {}) {
  const Scope scope;
  const absl::Status found = client.Get({name}, scope, options).Wait();
  if (absl::IsNotFound(found)) return "";
  RETURN_IF_ERROR(found);
  ASSIGN_OR_RETURN(const LoDTensor text, scope.Get<LoDTensor>(name));
  // Get falls back to the root scope, where an imported model file has a `settings` of its own.
  return text.dtype() == DType::kUInt8 ? TextOfTensor(text) : "";
}

// A rank with no position has taken no step, whatever count the servers give it. Outside
// synchronous mode it may only be late, and starts from 0. But if the job was begun by another
// number of ranks, the rows were shared out differently, and no rank can go on.
absl::StatusOr<int64_t> StepsTakenBefore(const Setup& setup, Client& client) {
  ASSIGN_OR_RETURN(const Progress progress, client.Resume());
  if (!progress.position.empty()) return DecodePosition(progress.position, setup.settings);
  ASSIGN_OR_RETURN(const std::string of_job, StoredText(client, SettingsName()));
  if (!of_job.empty()) {
    RETURN_IF_ERROR(CheckJoiningWith("--world", of_job, setup.settings));
    RETURN_IF_ERROR(CheckJoiningWith("--start-from", of_job, setup.settings));
  }
  if (client.mode() != Mode::kSync || progress.steps == 0) return 0;
  return DecodePosition(progress.position, setup.settings);
}

absl::Status ShareSettings(const Setup& setup, Client& client) {
  if (setup.job.rank == 0) {
    return client.Put({{SettingsName(), TensorOfText(setup.settings)}}).Wait();
  }
  if (client.mode() != Mode::kSync) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::string first, StoredText(client, SettingsName(), {.min_version = 1}));
  return CheckSameSettings(first, setup.settings, setup.job.rank);
}

// A job that resumes has this stored already, unless release 1 began it.
absl::Status StoreArchitecture(const Architecture& architecture, PserverClient& servers) {
  std::vector<NamedVariable> variables = ArchitectureForCheckpoints(architecture);
  if (servers.steps > 0) {
    ASSIGN_OR_RETURN(const std::string stored, StoredText(servers.client, variables.back().name));
    if (!stored.empty()) return absl::OkStatus();
  }
  return servers.client.Put(std::move(variables)).Wait();
}

absl::Status RefuseDenseOnServers(const Model& initial, Client& client) {
  ASSIGN_OR_RETURN(const std::vector<VariableInfo> listed, client.List());
  for (const VariableInfo& info : listed) {
    if (!info.trainable || info.name != initial.dense.front().name) continue;
    return FailedPrecondition("the servers hold ", info.name,
                              ", but with --strategy hybrid the trainers keep their own layers; ",
                              "train on with --start-from, or with --strategy ps");
  }
  return absl::OkStatus();
}

absl::Status Declare(const Setup& setup, const Model& initial, Client& client) {
  RETURN_IF_ERROR(
      client.DeclareTable(kTable, ServerTableOptions(initial.architecture, setup.optimizer)));
  if (setup.strategy == Strategy::kHybrid) return RefuseDenseOnServers(initial, client);
  for (const Parameter& parameter : initial.dense) {
    RETURN_IF_ERROR(client.Declare(parameter.name, parameter.value, setup.optimizer));
  }
  return absl::OkStatus();
}

absl::Status SendRows(const SelectedRows& table, Client& client) {
  constexpr size_t kBytesInACall = 16 * kMiB;
  constexpr size_t kIdBytes = sizeof(int64_t);
  const int64_t rows = table.value().dims()[0];
  const int64_t width = table.value().dims()[1];
  const size_t row_bytes = width * sizeof(float);
  const auto most = static_cast<int64_t>(kBytesInACall / (kIdBytes + row_bytes));
  for (int64_t first = 0; first < rows; first += most) {
    const int64_t count = std::min(most, rows - first);
    ASSIGN_OR_RETURN(const LoDTensor ids, LoDTensor::Wrap(DType::kInt64, {count},
                                                          table.rows_buffer().Slice(
                                                              first * kIdBytes, count * kIdBytes)));
    ASSIGN_OR_RETURN(
        const LoDTensor values,
        LoDTensor::Wrap(DType::kFloat32, {count, width},
                        table.value().buffer().Slice(first * row_bytes, count * row_bytes)));
    RETURN_IF_ERROR(client.SetRows(kTable, ids, values));
  }
  return absl::OkStatus();
}

// Rank 0 sends the rows, and then sets the mark for which the others wait. If it is killed before
// that, it sends them again; after that it must not, because the others may have trained them.
//
// A synchronous job that loses a server loses the rows and the mark together. In the other modes
// each server returns to its own last save. So there the rows are saved before the mark is set, and
// the mark before rank 0 trains.
absl::Status LoadEarlierRows(const SelectedRows& table, PserverClient& servers) {
  Client& client = servers.client;
  const bool saves = servers.checkpoints && client.mode() != Mode::kSync;
  ASSIGN_OR_RETURN(const std::string mark, StoredText(client, LoadedName()));
  if (mark.empty()) {
    RETURN_IF_ERROR(SendRows(table, client));
    if (saves) RETURN_IF_ERROR(client.Checkpoint().Wait());
    RETURN_IF_ERROR(client.Put({{LoadedName(), TensorOfText("yes")}}).Wait());
  }
  return saves ? client.Checkpoint().Wait() : absl::OkStatus();
}

absl::Status AwaitEarlierRows(const Setup& setup, Client& client) {
  const absl::Status status = StoredText(client, LoadedName(), {.min_version = 1}).status();
  if (absl::IsDeadlineExceeded(status)) {
    return DeadlineExceeded("trainer 0 has not sent the weights of --start-from to the servers; ",
                            "raise --timeout if it is only slow");
  }
  RETURN_IF_ERROR(status);
  ASSIGN_OR_RETURN(const std::string first, StoredText(client, SettingsName()));
  return CheckJoiningWith("--start-from", first, setup.settings);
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
  const bool first = setup.job.rank == 0;
  const bool loads = setup.starts_trained && servers.steps == 0;
  if (servers.steps == 0) RETURN_IF_ERROR(ShareSettings(setup, client));
  if (first && setup.strategy == Strategy::kServers) {
    RETURN_IF_ERROR(StoreArchitecture(initial.architecture, servers));
  }
  if (loads && !first) RETURN_IF_ERROR(AwaitEarlierRows(setup, client));
  RETURN_IF_ERROR(Declare(setup, initial, client));
  if (loads && first) {
    RETURN_IF_ERROR(Annotate(LoadEarlierRows(initial.table, servers), "--start-from"));
  }
  return servers;
}

}  // namespace sluice::trainer
