#pragma once

#include <memory>
#include <optional>
#include <string>

#include "collective/backend/backend.h"
#include "collective/failure/watchdog.h"
#include "sluice/communicator.h"

namespace sluice::collective {

// A ring is the ranks that run collectives together. This is one rank's connections to the others.
struct Ring {
  std::unique_ptr<Watchdog> watchdog;
  // The back end uses the watchdog, so it comes later here and is destroyed first.
  std::unique_ptr<Backend> backend;
  Communicator::Backend kind = Communicator::Backend::kGloo;
  std::optional<NcclId> nccl_id;
  std::string description;
};

// Finds the other ranks and connects the back ends. Returns only once every rank has done so, so
// that no rank needs the rendezvous server any more.
absl::StatusOr<Ring> FormRing(const CommunicatorOptions& options);

}  // namespace sluice::collective
