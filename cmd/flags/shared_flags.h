#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "cmd/flags/flags.h"
#include "sluice/client.h"
#include "sluice/job.h"

// Flags that mean the same in every program.
namespace sluice {

inline constexpr char kDefaultListen[] = "127.0.0.1:6170";

// Adds --tls-ca, --tls-cert and --tls-key.
void AddTlsFlags(FlagSet& flags, Credentials* credentials);
// Adds --token-file and the TLS flags.
void AddCredentialFlags(FlagSet& flags, Credentials* credentials);

// Adds --servers, --timeout and the credential flags. Without --servers, the servers are those that
// the environment names, if any.
void AddClientFlags(FlagSet& flags, ClientOptions* options);
// Fails if `options` name no server. Commands that cannot work without one call it.
absl::Status RequireServers(const ClientOptions& options);

// Adds --rank, --world, --local-rank, --endpoints, --endpoint, --coordinator and --job-id. Copy the
// client's servers into `options` before FindJob.
void AddJobFlags(FlagSet& flags, JobOptions* options);

// Adds --mode.
void AddModeFlag(FlagSet& flags, Mode* mode);

// Fails if --names was given but is empty, as from a variable that is not set. It would mean all.
absl::Status RefuseEmptyNames(const FlagSet& flags, const std::vector<std::string>& names);

}  // namespace sluice
