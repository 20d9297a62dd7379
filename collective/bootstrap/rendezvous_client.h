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

// One rank's visit to the place where its ring meets: a pserver, or else the small server that
// rank 0 runs meanwhile. Everything ends by the deadline.
//
// Without a pserver, the other ranks run such a server too. It is idle unless the ranks disagree
// about who rank 0 is, and then it is where they find that out.
class RendezvousClient {
 public:
  // Waits until the meeting's server answers. `options` must outlive the result.
  static absl::StatusOr<std::unique_ptr<RendezvousClient>> Open(const CommunicatorOptions& options,
                                                                Deadline deadline);

  // The address from which this host reaches the meeting.
  absl::StatusOr<LocalAddress> RouteToServer() const;

  // Waits for every rank.
  absl::StatusOr<v1::MeetResponse> Join(const v1::MeetRequest::Join& join);

  // These give up once `health` returns an error.
  using HealthCheck = std::function<absl::Status()>;
  absl::Status Post(const std::string& key, const std::string& value, const HealthCheck& health);
  absl::StatusOr<std::string> Fetch(const std::string& key, const HealthCheck& health);

 private:
  RendezvousClient(const CommunicatorOptions& options, Deadline deadline);

  absl::Status Connect();
  absl::StatusOr<Client> Dial(const std::string& address, absl::Duration timeout) const;
  absl::StatusOr<v1::MeetResponse> Ask(Client& client, v1::MeetRequest request, Deadline deadline,
                                       const HealthCheck& health) const;
  // Shows the request to a server where no rank should be waiting: this rank's own, or for rank 0
  // the next of the others'. Fails if one waits there with a conflicting request.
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
