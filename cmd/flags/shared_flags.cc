#include "cmd/flags/shared_flags.h"

#include <cstdlib>

#include "core/token.h"

namespace sluice {
namespace {

// A command that only talks to servers has no use for the rest of the job's settings.
absl::StatusOr<Job> FindServers() {
  std::map<std::string, std::string> environment;
  for (const char* name : {"SLUICE_SERVERS", "PADDLE_PSERVERS_IP_PORT_LIST"}) {
    if (const char* value = std::getenv(name)) environment[name] = value;
  }
  return FindJob({.environment = environment});
}

}  // namespace

void AddTlsFlags(FlagSet& flags, Credentials* credentials) {
  flags.Add("--tls-ca", &credentials->ca_file, "Who signs the other end's certificate")
      .Takes("FILE");
  flags.Add("--tls-cert", &credentials->cert_file, "This end's certificate").Takes("FILE");
  flags.Add("--tls-key", &credentials->key_file, "This end's private key").Takes("FILE");
}

void AddCredentialFlags(FlagSet& flags, Credentials* credentials) {
  flags.Custom("--token-file", "FILE", "", "Holds the job's secret (default: $SLUICE_TOKEN)",
               [credentials](const Flag&, const std::string& path) -> absl::Status {
                 ASSIGN_OR_RETURN(credentials->token, ReadTokenFile(path));
                 return absl::OkStatus();
               });
  AddTlsFlags(flags, credentials);
}

void AddClientFlags(FlagSet& flags, ClientOptions* options) {
  flags.Add("--servers", &options->servers, "HOST:PORT of each server (default: $SLUICE_SERVERS)");
  const absl::StatusOr<Job> job = FindServers();
  if (job.ok() && options->servers.empty()) options->servers = job->servers;
  flags.Add("--timeout", &options->timeout, "How long to wait for a server or a peer");
  AddCredentialFlags(flags, &options->credentials);
}

absl::Status RequireServers(const ClientOptions& options) {
  if (!options.servers.empty()) return absl::OkStatus();
  RETURN_IF_ERROR(FindServers().status());
  return InvalidArgument("no server was named; pass --servers HOST:PORT or set SLUICE_SERVERS");
}

void AddJobFlags(FlagSet& flags, JobOptions* options) {
  flags.Add("--rank", &options->rank, "This trainer's number (default: from the launcher)");
  flags.Add("--world", &options->world, "The number of trainers (default: from the launcher)");
  flags.Add("--local-rank", &options->local_rank, "This trainer's number on its host");
  flags.Add("--endpoints", &options->endpoints, "HOST:PORT of each trainer, by rank");
  flags.Add("--endpoint", &options->endpoint, "Where the others reach this trainer")
      .Takes("HOST:PORT");
  flags.Add("--coordinator", &options->coordinator, "Where rank 0 is, in a job with no servers")
      .Takes("HOST:PORT");
  flags.Add("--job-id", &options->id, "Tells this job from others");
}

void AddModeFlag(FlagSet& flags, Mode* mode) {
  flags.Choice(
      "--mode", mode,
      {{"sync", Mode::kSync}, {"async", Mode::kAsync}, {"ssp", Mode::kSsp}, {"geo", Mode::kGeo}},
      "How trainers share parameters");
}

absl::Status RefuseEmptyNames(const FlagSet& flags, const std::vector<std::string>& names) {
  if (!flags.Given("--names") || !names.empty()) return absl::OkStatus();
  return InvalidArgument("--names is empty; leave it out to choose all");
}

}  // namespace sluice
