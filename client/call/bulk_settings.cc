#include "client/call/bulk_settings.h"

#include <algorithm>

#include "core/endpoint.h"
#include "core/loopback.h"

namespace sluice {
namespace {

bool AllOnLoopback(const ClientOptions& options) {
  return std::all_of(options.servers.begin(), options.servers.end(), [](const std::string& server) {
    const absl::StatusOr<HostPort> endpoint = ParseHostPort(server);
    return endpoint.ok() && IsLoopbackHost(endpoint->host);
  });
}

// A lane of gRPC keeps a core busy at each end. A second one would only take turns with the first.
bool CoresForOneLane(const ClientOptions& options, int cores) {
  return cores < 4 && AllOnLoopback(options) && !UsesSockets(options);
}

}  // namespace

// A socket would carry the data past TLS.
bool UsesSockets(const ClientOptions& options) {
  return options.data_sockets && options.credentials.ca_file.empty();
}

// Small chunks stay in the cache between one copy and the next. Through shared memory, larger ones
// need fewer messages and fewer waits for a GPU.
size_t DefaultChunkBytes(const ClientOptions& options, int cores) {
  const size_t over_sockets = CoresForOneLane(options, cores) ? 512 * kKiB : kMiB;
  return options.shared_memory && AllOnLoopback(options) ? 2 * over_sockets : over_sockets;
}

int ShareOfCores(const ClientOptions& options, int cores, int trainers) {
  return AllOnLoopback(options) ? std::max(1, cores / std::max(1, trainers)) : cores;
}

int BulkLanesOfPartition(int partitions, int cores) {
  return std::max(1, std::min(cores / 2, 8) / partitions);
}

int DefaultBulkLanes(const ClientOptions& options, int cores) {
  if (CoresForOneLane(options, cores)) return 1;
  return std::max(2, std::min(cores / 2, 8) / static_cast<int>(options.servers.size()));
}

}  // namespace sluice
