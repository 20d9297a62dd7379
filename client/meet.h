#pragma once

#include <functional>

#include "proto/rendezvous.pb.h"
#include "sluice/client.h"

namespace sluice {

// Sends `request` to the first server's rendezvous. `done` runs once and must not block.
void Meet(Client& client, v1::MeetRequest request, absl::Duration timeout,
          std::function<void(absl::StatusOr<v1::MeetResponse>)> done);

}  // namespace sluice
