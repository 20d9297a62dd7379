#include "server/rpc/access.h"

#include <grpcpp/server_context.h>

#include <string_view>

#include "core/endpoint.h"
#include "core/loopback.h"
#include "core/status.h"
#include "core/token.h"
#include "transport/grpc_settings.h"

namespace sluice {
namespace {

// Takes a time that depends on the length of `offered` alone.
bool SameSecret(std::string_view offered, std::string_view secret) {
  if (secret.empty()) return false;
  size_t difference = offered.size() ^ secret.size();
  for (size_t i = 0; i < offered.size(); ++i) difference |= offered[i] ^ secret[i % secret.size()];
  return difference == 0;
}

}  // namespace

absl::Status CheckAccessOptions(const ServerOptions& options) {
  const std::string& token = options.credentials.token;
  RETURN_IF_ERROR(CheckToken(token));
  RETURN_IF_ERROR(CheckToken(options.read_token));
  if (!options.read_token.empty() && (token.empty() || token == options.read_token)) {
    return InvalidArgument("a read-only token needs a different token for writers");
  }
  ASSIGN_OR_RETURN(const HostPort endpoint, ParseHostPort(options.listen));
  if (options.insecure || !token.empty() || !options.credentials.ca_file.empty()) return {};
  if (!IsLoopbackHost(endpoint.host)) {
    return FailedPrecondition("anyone who can reach ", options.listen,
                              " could change the variables; set SLUICE_TOKEN or --token-file, use "
                              "mutual TLS, or accept that with --insecure");
  }
  const absl::StatusOr<HostPort> metrics = ParseHostPort(options.metrics_listen);
  if (!metrics.ok() || IsLoopbackHost(metrics->host)) return {};
  return FailedPrecondition("a server with no credentials stays on loopback, and ",
                            options.metrics_listen,
                            " for metrics is not; accept that with --insecure");
}

absl::StatusOr<Access> Authenticate(const ServerOptions& options,
                                    const grpc::ServerContext& context) {
  if (options.credentials.token.empty()) return Access::kWrite;
  const auto header = context.client_metadata().find(kTokenHeader);
  if (header == context.client_metadata().end()) {
    return Unauthenticated("the server needs a token; set SLUICE_TOKEN or --token-file");
  }
  std::string_view offered(header->second.data(), header->second.size());
  if (offered.starts_with(kTokenScheme)) {
    offered.remove_prefix(std::string_view(kTokenScheme).size());
    if (SameSecret(offered, options.credentials.token)) return Access::kWrite;
    if (SameSecret(offered, options.read_token)) return Access::kRead;
  }
  return Unauthenticated("the token is not this server's");
}

uint64_t SessionId(uint64_t client, Access access) {
  constexpr uint64_t kReaderBit = uint64_t{1} << 63;
  return access == Access::kRead && client != 0 ? client | kReaderBit : client & ~kReaderBit;
}

}  // namespace sluice
