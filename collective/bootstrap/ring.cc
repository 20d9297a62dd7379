#include "collective/bootstrap/ring.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cluster/rendezvous_rules.h"
#include "collective/backend/gloo_comm.h"
#include "collective/backend/nccl_backend.h"
#include "collective/bootstrap/preflight.h"
#include "collective/bootstrap/rendezvous_client.h"
#include "collective/failure/heartbeat_transport.h"
#include "core/hash.h"
#include "core/log.h"
#include "core/loopback.h"
#include "core/status.h"

namespace sluice::collective {
namespace {

absl::StatusOr<std::string> NewIdBytes() {
  const absl::StatusOr<NcclId> id = NewNcclId();
  if (!id.ok()) return AddNcclAdvice(id.status());
  return std::string(reinterpret_cast<const char*>(id->bytes.data()), id->bytes.size());
}

class RingBuilder {
 public:
  explicit RingBuilder(const CommunicatorOptions& options)
      : options_(options), deadline_(After(options.timeout)) {}

  absl::StatusOr<Ring> Build() {
    RETURN_IF_ERROR(JoinRendezvous());
    RETURN_IF_ERROR(StartWatchdog());
    Watchdog& watchdog = *ring_.watchdog;
    RETURN_IF_ERROR(watchdog.Begin("connecting", Until(deadline_)).status());
    absl::Status status = ConnectBackend();
    if (status.ok()) {
      ring_.backend->EndCall(kStartUpCall, watchdog);
      status = watchdog.AwaitFinished(kStartUpCall, deadline_);
    } else {
      status = watchdog.Fail(kStartUpCall, status);
    }
    if (!status.ok()) return uses_nccl_ ? AddNcclAdvice(status) : status;
    if (options_.scope && ring_.nccl_id) {
      options_.scope->Set(Cat(options_.job_id, "/ring_", options_.ring, "/generation_",
                              options_.generation, "/nccl_id"),
                          *ring_.nccl_id);
    }
    return std::move(ring_);
  }

 private:
  absl::Status JoinRendezvous() {
    ASSIGN_OR_RETURN(PreparedJoin prepared, PrepareJoin(options_));
    RingJoin& join = prepared.join;
    ring_.description = prepared.description;
    if (options_.world > 1) {
      ASSIGN_OR_RETURN(rendezvous_, RendezvousClient::Open(options_, deadline_));
      ASSIGN_OR_RETURN(local_, options_.interface.empty() ? rendezvous_->RouteToServer()
                                                          : AddressNamed(options_.interface));
      join.set_address(local_.address);
    }
    if (options_.rank == 0) RETURN_IF_ERROR(FillBootstrapInfo(join));
    if (rendezvous_ != nullptr) {
      ASSIGN_OR_RETURN(joined_, rendezvous_->Join(join));
      if (!joined_.seat().outside_address().empty()) RETURN_IF_ERROR(MoveOffLoopback());
      ring_.description += Cat(", interface ", local_.interface, " (", local_.address, ")");
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::vector<RankAssignment> assignments, AssignRanks({&join}));
    *joined_.mutable_seat() = assignments[0];
    *joined_.mutable_invitation() = join.invitation();
    return absl::OkStatus();
  }

  absl::Status FillBootstrapInfo(RingJoin& join) {
    BootstrapInfo& bootstrap = *join.mutable_invitation();
    if (rendezvous_ != nullptr) RETURN_IF_ERROR(ListenForHeartbeats(bootstrap));
    bootstrap.set_secret(RandomId());
    if (SuitsNccl(join)) {
      ASSIGN_OR_RETURN(*bootstrap.mutable_nccl_id(), NewIdBytes());
    }
    return absl::OkStatus();
  }

  absl::Status ListenForHeartbeats(BootstrapInfo& bootstrap) {
    ASSIGN_OR_RETURN(listener_, ListenOnFreePort(local_.address));
    bootstrap.set_host(local_.address);
    bootstrap.set_port(listener_.port);
    return absl::OkStatus();
  }

  // The ranks on the rendezvous's host may have reached it over loopback, where those of other
  // hosts cannot reach them. They move to the address that leads to such a rank, and rank 0 tells
  // everyone where it now takes heartbeats.
  absl::Status MoveOffLoopback() {
    constexpr char kKey[] = "invitation";
    if (options_.interface.empty() && IsLoopbackHost(local_.address)) {
      ASSIGN_OR_RETURN(local_, AddressToward(joined_.seat().outside_address()));
    }
    // There is no watchdog yet. The rendezvous itself ends the wait if a rank leaves.
    const RendezvousClient::HealthCheck healthy = [] { return absl::OkStatus(); };
    BootstrapInfo& bootstrap = *joined_.mutable_invitation();
    if (options_.rank == 0) {
      RETURN_IF_ERROR(ListenForHeartbeats(bootstrap));
      return rendezvous_->Post(kKey, bootstrap.SerializeAsString(), healthy);
    }
    ASSIGN_OR_RETURN(const std::string bytes, rendezvous_->Fetch(kKey, healthy));
    if (bootstrap.ParseFromString(bytes)) return absl::OkStatus();
    return DataLoss("rank 0 posted an address that rank ", options_.rank, " cannot read");
  }

  absl::Status StartWatchdog() {
    const HeartbeatConfig config(options_.heartbeat_timeout);
    std::unique_ptr<HeartbeatTransport> heartbeats;
    if (options_.rank == 0) {
      heartbeats = NewHeartbeatServer(std::move(listener_), joined_.invitation().secret(),
                                      options_.world, config);
    } else {
      ASSIGN_OR_RETURN(heartbeats, ConnectHeartbeatClient(joined_.invitation(), config));
    }
    ASSIGN_OR_RETURN(ring_.watchdog, Watchdog::Start(options_.rank, std::move(heartbeats)));
    return absl::OkStatus();
  }

  absl::Status ConnectBackend() {
    const RankAssignment& assignment = joined_.seat();
    if (options_.heterogeneous || (assignment.any_gpu() && !assignment.all_nccl())) {
      ring_.kind = Communicator::Backend::kHeterogeneous;
      ASSIGN_OR_RETURN(ring_.backend, ConnectHeterogeneous());
    } else if (assignment.all_nccl()) {
      ring_.kind = Communicator::Backend::kNccl;
      ASSIGN_OR_RETURN(ring_.nccl_id, ParseId(joined_.invitation().nccl_id()));
      ASSIGN_OR_RETURN(ring_.backend, ConnectNccl(*ring_.nccl_id, options_.rank, options_.world));
    } else {
      ASSIGN_OR_RETURN(ring_.backend, ConnectGloo("everyone", options_.rank, options_.world));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Backend>> ConnectHeterogeneous() {
    const RankAssignment& assignment = joined_.seat();
    const std::string group = Cat("group ", assignment.group());
    HeterogeneousParts parts{.replicas = options_.world * static_cast<int>(options_.places.size())};
    ASSIGN_OR_RETURN(parts.everyone, ConnectGloo("everyone", options_.rank, options_.world));
    if (assignment.group_rank() == 0) {
      ASSIGN_OR_RETURN(parts.leaders,
                       ConnectGloo("leaders", assignment.group(), assignment.groups()));
    }
    if (assignment.group_nccl()) {
      ASSIGN_OR_RETURN(const NcclId id, GroupId(group));
      ASSIGN_OR_RETURN(parts.group,
                       ConnectNccl(id, assignment.group_rank(), assignment.group_size()));
    } else {
      ASSIGN_OR_RETURN(parts.group,
                       ConnectGloo(group, assignment.group_rank(), assignment.group_size()));
    }
    return NewHeterogeneousBackend(std::move(parts));
  }

  // Returns the NCCL id of this rank's group. Each group's leader makes one and posts it. Group 0
  // is led by rank 0, whose id has already arrived in the BootstrapInfo.
  absl::StatusOr<NcclId> GroupId(const std::string& group) {
    std::string bytes = joined_.invitation().nccl_id();
    if (joined_.seat().group() == 0) return ParseId(bytes);
    if (joined_.seat().group_rank() == 0) {
      ASSIGN_OR_RETURN(bytes, NewIdBytes());
      RETURN_IF_ERROR(rendezvous_->Post(group, bytes, health_));
    } else {
      ASSIGN_OR_RETURN(bytes, rendezvous_->Fetch(group, health_));
    }
    return ParseId(bytes);
  }

  static absl::StatusOr<NcclId> ParseId(const std::string& bytes) {
    NcclId id;
    if (bytes.size() != id.bytes.size()) return DataLoss("an NCCL id of ", bytes.size(), " bytes");
    std::memcpy(id.bytes.data(), bytes.data(), bytes.size());
    return id;
  }

  absl::StatusOr<std::unique_ptr<Backend>> ConnectNccl(const NcclId& id, int rank, int size) {
    if (options_.share_gpu && size > 1 && std::getenv("NCCL_HOSTID") == nullptr) {
      return FailedPrecondition("share_gpu needs a call to PrepareProcessToShareGpu in main()");
    }
    uses_nccl_ = true;
    if (const std::optional<std::string> warning = CheckSharedMemory()) LogWarning(*warning);
    NcclOptions nccl{id, rank, size};
    for (const Place& place : options_.places) nccl.devices.push_back(place.device);
    return NewNcclBackend(nccl, *ring_.watchdog);
  }

  absl::StatusOr<std::unique_ptr<Backend>> ConnectGloo(const std::string& name, int rank,
                                                       int size) {
    if (size == 1) return NewHostBackend(nullptr, 0, 1);
    const auto key = [&](int owner) { return Cat("addresses of ", name, ", member ", owner); };
    const GlooComm::Options gloo = {
        rank, size, local_.address,
        [&](const std::string& value) { return rendezvous_->Post(key(rank), value, health_); },
        [&](int peer) { return rendezvous_->Fetch(key(peer), health_); }};
    ASSIGN_OR_RETURN(std::shared_ptr<GlooComm> comm, GlooComm::Connect(gloo, *ring_.watchdog));
    return NewHostBackend(std::move(comm), rank, size);
  }

  const CommunicatorOptions& options_;
  const Deadline deadline_;
  const RendezvousClient::HealthCheck health_ = [this] { return ring_.watchdog->status(); };
  std::unique_ptr<RendezvousClient> rendezvous_;  // Null in a world of one.
  LocalAddress local_;
  ListeningSocket listener_;
  v1::MeetResponse joined_;
  bool uses_nccl_ = false;
  Ring ring_;
};

}  // namespace

absl::StatusOr<Ring> FormRing(const CommunicatorOptions& options) {
  return RingBuilder(options).Build();
}

}  // namespace sluice::collective
