#include "collective/bootstrap/preflight.h"

#include <sys/statvfs.h>
#include <unistd.h>

#include <cstdlib>
#include <map>

#include "cluster/rendezvous_rules.h"
#include "collective/backend/nccl_backend.h"
#include "core/endpoint.h"
#include "core/hash.h"
#include "core/path.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::collective {
namespace {

std::string OwnHostName() {
  char name[256] = "";
  gethostname(name, sizeof(name) - 1);
  return name;
}

absl::Status CheckAddresses(const CommunicatorOptions& options) {
  if (options.world == 1 || !options.servers.empty()) return absl::OkStatus();
  if (options.endpoints.empty()) {
    if (!options.coordinator.empty()) return ParseHostPort(options.coordinator).status();
    return InvalidArgument(options.world,
                           " ranks need a place to meet: give servers, endpoints or a coordinator");
  }
  if (options.endpoints.size() != options.world) {
    return InvalidArgument("rank ", options.rank, " has world size ", options.world, " but ",
                           options.endpoints.size(), " endpoints");
  }
  std::map<std::string, int> ranks;
  for (int rank = 0; rank < options.world; ++rank) {
    const std::string& endpoint = options.endpoints[rank];
    ASSIGN_OR_RETURN(const HostPort parsed, ParseHostPort(endpoint));
    if (parsed.port == 0) return InvalidArgument("the endpoint of rank ", rank, " has port 0");
    if (const auto [first, fresh] = ranks.emplace(endpoint, rank); !fresh) {
      return InvalidArgument("rank ", first->second, " and rank ", rank, " have the same endpoint ",
                             endpoint);
    }
  }
  return absl::OkStatus();
}

absl::Status AddDevices(const CommunicatorOptions& options, PreparedJoin& prepared) {
  for (const Place& place : options.places) {
    if (!place.is_cuda()) {
      prepared.description += ", CPU";
      continue;
    }
    RETURN_IF_ERROR(LoadNccl());
    if (options.world > 1) RETURN_IF_ERROR(CheckNcclDoesNotBlock());
    ASSIGN_OR_RETURN(const GpuIdentity gpu, IdentifyGpu(place.device));
    prepared.join.add_gpus(gpu.uuid);
    prepared.description += Cat(", GPU ", place.device, " (", gpu.model, ")");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<PreparedJoin> PrepareJoin(const CommunicatorOptions& options) {
  RETURN_IF_ERROR(Annotate(CheckPath(options.job_id), "the job's name"));
  if (!IsUtf8(options.node)) return InvalidArgument("the node's name is not UTF-8");
  if (options.timeout <= absl::ZeroDuration() ||
      options.heartbeat_timeout <= absl::ZeroDuration()) {
    return InvalidArgument("timeout and heartbeat_timeout must be positive");
  }
  PreparedJoin prepared{.description = Cat("host ", OwnHostName())};
  RingJoin& join = prepared.join;
  join.set_job(options.job_id);
  join.set_ring(options.ring);
  join.set_generation(options.generation);
  join.set_rank(options.rank);
  join.set_world(options.world);
  join.set_places(static_cast<int>(options.places.size()));
  join.set_node(options.node.empty() ? OwnHostName() : options.node);
  join.set_share_gpu(options.share_gpu);
  join.set_heterogeneous(options.heterogeneous);
  RETURN_IF_ERROR(CheckJoin(join));
  RETURN_IF_ERROR(CheckAddresses(options));
  if (options.servers.empty()) {
    for (const std::string& endpoint : options.endpoints) {
      join.set_endpoints_hash(HashBytes(endpoint, join.endpoints_hash()));
    }
  }
  RETURN_IF_ERROR(AddDevices(options, prepared));
  return prepared;
}

std::optional<std::string> CheckSharedMemory(const std::string& folder) {
  constexpr uint64_t kComfortable = 512 * kMiB;
  struct statvfs usage {};
  if (statvfs(folder.c_str(), &usage) != 0) return std::nullopt;
  const uint64_t free_bytes = uint64_t{usage.f_bavail} * usage.f_frsize;
  if (free_bytes >= kComfortable) return std::nullopt;
  return Cat(folder, " has only ", FormatBytes(free_bytes),
             " free, and NCCL may need more; start the container with --shm-size=1g, or set "
             "NCCL_SHM_DISABLE=1");
}

absl::Status AddNcclAdvice(const absl::Status& status) {
  if (!absl::IsDeadlineExceeded(status) && !absl::IsUnavailable(status)) return status;
  const char* chosen = std::getenv("NCCL_SOCKET_IFNAME");
  return {status.code(),
          Cat(status.message(), "; NCCL did not start: set NCCL_SOCKET_IFNAME (here ",
              chosen != nullptr ? Quote(chosen) : "unset",
              ") to an interface that joins all hosts, and NCCL_DEBUG=INFO to see what it tries")};
}

}  // namespace sluice::collective
