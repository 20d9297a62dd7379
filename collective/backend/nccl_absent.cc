#if !SLUICE_WITH_NCCL

#include "collective/backend/nccl_backend.h"
#include "core/status.h"

namespace sluice::collective {

absl::Status LoadNccl() {
  return Unimplemented(
      "collectives on GPUs are unsupported: this build has no NCCL; install CUDA and libnccl-dev, "
      "and build again");
}

absl::Status CheckNcclDoesNotBlock() { return LoadNccl(); }

absl::StatusOr<NcclId> NewNcclId() { return LoadNccl(); }

absl::StatusOr<GpuIdentity> IdentifyGpu(int /*device*/) { return LoadNccl(); }

absl::StatusOr<std::unique_ptr<Backend>> NewNcclBackend(const NcclOptions& /*options*/,
                                                        Watchdog& /*watchdog*/) {
  return LoadNccl();
}

}  // namespace sluice::collective

#endif  // !SLUICE_WITH_NCCL
