#pragma once

#include <optional>
#include <string>

#include "client/status.h"

namespace sluice {

// Asks whichever server of a cluster answers, and stays with that one while it does. It passes over
// a server that lags behind, so its answers never go back to an older map. Not thread-safe.
class ClusterContact {
 public:
  static constexpr absl::Duration kAskEvery = absl::Milliseconds(50);

  explicit ClusterContact(ClientOptions options) : options_(std::move(options)) {}

  // The request may reach several servers, so it must be safe to repeat.
  absl::StatusOr<v1::ServerStatus::Cluster> Ask(const v1::Request& request);
  absl::StatusOr<v1::ServerStatus::Cluster> Status() { return Ask(StatusRequest()); }

  static v1::Request StatusRequest();

 private:
  // `patience` is the timeout of a new connection, and of all its requests.
  absl::StatusOr<v1::ServerStatus::Cluster> AskNext(const v1::Request& request,
                                                    absl::Duration patience);
  absl::Status Remember(const v1::ServerStatus::Cluster& answer);

  // The list of servers grows by those on the map.
  ClientOptions options_;
  size_t next_ = 0;
  // The one that last answered.
  std::optional<ServerContact> contact_;
  v1::ClusterMap newest_;
};

}  // namespace sluice
