#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "collective/socket.h"
#include "core/thread/mutex.h"
#include "proto/rendezvous.pb.h"
#include "sluice/client.h"
#include "sluice/communicator.h"
#include "sluice/server.h"

namespace sluice::collective {

// One rank's client of the rendezvous, where the ranks of a ring find one another. The rendezvous
// is on a pserver, or else on a small server that rank 0 runs while the ring forms. Every call ends
// by the deadline given to Open.
//
// When the ranks are given a list of endpoints, each of them runs such a server. Those of the other
// ranks are idle unless the ranks disagree about who rank 0 is, and then they are where that is
// found out.
class RendezvousClient {
 public:
  // Waits until the rendezvous server answers. `options` must outlive the result.
  static absl::StatusOr<std::unique_ptr<RendezvousClient>> Open(const CommunicatorOptions& options,
                                                                Deadline deadline);

  // Returns the address from which this host reaches the rendezvous server.
  absl::StatusOr<LocalAddress> RouteToServer() const;

  // Joins the ring, and waits until every rank has joined.
  absl::StatusOr<v1::MeetResponse> Join(const v1::MeetRequest::Join& join);

  // After Join, ranks exchange values by key: Post publishes one, and Fetch waits for one. Both
  // give up once `health` returns an error.
  using HealthCheck = std::function<absl::Status()>;
  absl::Status Post(const std::string& key, const std::string& value, const HealthCheck& health);
  absl::StatusOr<std::string> Fetch(const std::string& key, const HealthCheck& health);

 private:
  RendezvousClient(const CommunicatorOptions& options, Deadline deadline);

  absl::Status Connect();
  absl::StatusOr<Client> Dial(const std::string& address, absl::Duration timeout) const;
  absl::StatusOr<v1::MeetResponse> Ask(Client& client, v1::MeetRequest request, Deadline deadline,
                                       const HealthCheck& health) const;
  // Looks for ranks whose list of endpoints differs from this rank's. It sends the request as a
  // probe to a server where no rank should be waiting: this rank's own, or for rank 0 each of the
  // others' in turn. Fails if a rank waits there with a conflicting request.
  absl::Status Probe(v1::MeetRequest request);

  const CommunicatorOptions& options_;
  const Deadline deadline_;
  const uint64_t ticket_;
  std::string address_;
  size_t probes_ = 0;
  std::shared_ptr<Server> own_server_;
  std::optional<Client> client_;
};

}  // namespace sluice::collective
