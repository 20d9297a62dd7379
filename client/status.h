#pragma once

#include <vector>

#include "proto/sluice.pb.h"
#include "sluice/client.h"

namespace sluice {

// Each server's own account of the job, in the order of the client's list.
absl::StatusOr<std::vector<v1::ServerStatus>> FetchStatus(Client& client);

}  // namespace sluice
