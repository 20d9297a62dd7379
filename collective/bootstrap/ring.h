#pragma once

#include <memory>
#include <optional>
#include <string>

#include "collective/backend/backend.h"
#include "collective/failure/watchdog.h"
#include "sluice/communicator.h"

namespace sluice::collective {

// One rank's connections to the others.
struct Ring {
  std::unique_ptr<Watchdog> watchdog;
  std::unique_ptr<Backend> backend;  // Destroyed first.
  Communicator::Backend kind = Communicator::Backend::kGloo;
  std::optional<NcclId> nccl_id;
  std::string description;
};

// Meets the other ranks and connects the back ends. Returns once every rank has done so, so that
// nobody needs the meeting's server any more.
absl::StatusOr<Ring> FormRing(const CommunicatorOptions& options);

}  // namespace sluice::collective
