#include "collective/backend/backend.h"

#include "collective/failure/watchdog.h"
#include "core/status.h"

namespace sluice::collective {

void Backend::EndCall(uint64_t call, Watchdog& watchdog) { watchdog.Finish(call); }

absl::StatusOr<ncclComm*> Backend::nccl_comm(int /*place*/) const {
  return FailedPrecondition("this ring is not one NCCL communicator");
}

}  // namespace sluice::collective
