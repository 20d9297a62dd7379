#include "collective/bootstrap/ring.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cluster/rendezvous_rules.h"
#include "collective/backend/gloo_link.h"
#include "collective/backend/nccl_backend.h"
#include "collective/bootstrap/preflight.h"
#include "collective/bootstrap/venue.h"
#include "collective/failure/liaison.h"
#include "core/hash.h"
#include "core/log.h"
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
    RETURN_IF_ERROR(MeetOthers());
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
  absl::Status MeetOthers() {
    ASSIGN_OR_RETURN(Introduction introduction, Introduce(options_));
    RingJoin& join = introduction.join;
    ring_.description = introduction.description;
    if (options_.world > 1) {
      ASSIGN_OR_RETURN(venue_, Venue::Open(options_, deadline_));
      ASSIGN_OR_RETURN(local_, options_.interface.empty() ? venue_->RouteToMeeting()
                                                          : AddressNamed(options_.interface));
      ring_.description += Cat(", interface ", local_.interface, " (", local_.address, ")");
    }
    if (options_.rank == 0) RETURN_IF_ERROR(Invite(join));
    if (venue_ != nullptr) {
      ASSIGN_OR_RETURN(welcome_, venue_->Join(join));
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const std::vector<v1::Seat> seats, AssignSeats({&join}));
    *welcome_.mutable_seat() = seats[0];
    *welcome_.mutable_invitation() = join.invitation();
    return absl::OkStatus();
  }

  absl::Status Invite(RingJoin& join) {
    v1::Invitation& invitation = *join.mutable_invitation();
    if (venue_ != nullptr) {
      ASSIGN_OR_RETURN(listener_, ListenOnFreePort(local_.address));
    }
    invitation.set_host(local_.address);
    invitation.set_port(listener_.port);
    invitation.set_secret(RandomId());
    if (SuitsNccl(join)) {
      ASSIGN_OR_RETURN(*invitation.mutable_nccl_id(), NewIdBytes());
    }
    return absl::OkStatus();
  }

  absl::Status StartWatchdog() {
    const Rhythm rhythm(options_.heartbeat_timeout);
    std::unique_ptr<Liaison> liaison;
    if (options_.rank == 0) {
      liaison =
          HostJudge(std::move(listener_), welcome_.invitation().secret(), options_.world, rhythm);
    } else {
      ASSIGN_OR_RETURN(liaison, DialJudge(welcome_.invitation(), rhythm));
    }
    ASSIGN_OR_RETURN(ring_.watchdog, Watchdog::Start(options_.rank, std::move(liaison)));
    return absl::OkStatus();
  }

  absl::Status ConnectBackend() {
    const v1::Seat& seat = welcome_.seat();
    if (options_.heterogeneous || (seat.any_gpu() && !seat.all_nccl())) {
      ring_.kind = Communicator::Backend::kHeterogeneous;
      ASSIGN_OR_RETURN(ring_.backend, ConnectHeterogeneous());
    } else if (seat.all_nccl()) {
      ring_.kind = Communicator::Backend::kNccl;
      ASSIGN_OR_RETURN(ring_.nccl_id, ParseId(welcome_.invitation().nccl_id()));
      ASSIGN_OR_RETURN(ring_.backend, ConnectNccl(*ring_.nccl_id, options_.rank, options_.world));
    } else {
      ASSIGN_OR_RETURN(ring_.backend, ConnectGloo("everyone", options_.rank, options_.world));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Backend>> ConnectHeterogeneous() {
    const v1::Seat& seat = welcome_.seat();
    const std::string group = Cat("group ", seat.group());
    HeterogeneousParts parts{.replicas = options_.world * static_cast<int>(options_.places.size())};
    ASSIGN_OR_RETURN(parts.everyone, ConnectGloo("everyone", options_.rank, options_.world));
    if (seat.group_rank() == 0) {
      ASSIGN_OR_RETURN(parts.leaders, ConnectGloo("leaders", seat.group(), seat.groups()));
    }
    if (seat.group_nccl()) {
      ASSIGN_OR_RETURN(const NcclId id, GroupId(group));
      ASSIGN_OR_RETURN(parts.group, ConnectNccl(id, seat.group_rank(), seat.group_size()));
    } else {
      ASSIGN_OR_RETURN(parts.group, ConnectGloo(group, seat.group_rank(), seat.group_size()));
    }
    return NewHeterogeneousBackend(std::move(parts));
  }

  // Rank 0 leads group 0, and has already sent its id.
  absl::StatusOr<NcclId> GroupId(const std::string& group) {
    std::string bytes = welcome_.invitation().nccl_id();
    if (welcome_.seat().group() == 0) return ParseId(bytes);
    if (welcome_.seat().group_rank() == 0) {
      ASSIGN_OR_RETURN(bytes, NewIdBytes());
      RETURN_IF_ERROR(venue_->Post(group, bytes, health_));
    } else {
      ASSIGN_OR_RETURN(bytes, venue_->Fetch(group, health_));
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
    const GlooLink::Options gloo = {
        rank, size, local_.address,
        [&](const std::string& value) { return venue_->Post(key(rank), value, health_); },
        [&](int peer) { return venue_->Fetch(key(peer), health_); }};
    ASSIGN_OR_RETURN(std::shared_ptr<GlooLink> link, GlooLink::Connect(gloo, *ring_.watchdog));
    return NewHostBackend(std::move(link), rank, size);
  }

  const CommunicatorOptions& options_;
  const Deadline deadline_;
  const Venue::Health health_ = [this] { return ring_.watchdog->status(); };
  std::unique_ptr<Venue> venue_;  // Null in a world of one.
  LocalAddress local_;
  Listener listener_;
  v1::MeetResponse welcome_;
  bool uses_nccl_ = false;
  Ring ring_;
};

}  // namespace

absl::StatusOr<Ring> FormRing(const CommunicatorOptions& options) {
  return RingBuilder(options).Build();
}

}  // namespace sluice::collective
