#pragma once

#include <vector>

#include "proto/sluice.pb.h"
#include "sluice/client.h"

namespace sluice {

// Stands in for release 1's private function. It asks the servers of the client that connected
// last, each over a connection of its own, after they have seen `client`'s earlier calls.
absl::StatusOr<std::vector<v1::ServerStatus>> FetchStatus(Client& client);

}  // namespace sluice
