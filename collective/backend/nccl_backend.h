#pragma once

#include <memory>
#include <string>
#include <vector>

#include "collective/backend/backend.h"

// In a build without NCCL, the functions that return a status return UNIMPLEMENTED.
namespace sluice::collective {

// Opens the library, once: SLUICE_NCCL_LIBRARY if that is set, and otherwise libnccl.so.2.
absl::Status LoadNccl();
// Fails if NCCL_COMM_BLOCKING makes NCCL's calls wait for other ranks, which no abort could end.
absl::Status CheckNcclDoesNotBlock();
// The rest require that LoadNccl has succeeded.

absl::StatusOr<NcclId> NewNcclId();

struct GpuIdentity {
  std::string model;
  // Differs between physical GPUs, however each process numbers them.
  std::string uuid;
};

absl::StatusOr<GpuIdentity> IdentifyGpu(int device);

struct NcclOptions {
  NcclId id;
  int rank = 0;
  int world = 1;
  std::vector<int> devices;
};

// Waits for the other ranks. Destroy the result before `watchdog`. Every rank of the ring must
// announce its calls to its watchdog, because NCCL itself does not compare them.
absl::StatusOr<std::unique_ptr<Backend>> NewNcclBackend(const NcclOptions& options,
                                                        Watchdog& watchdog);

}  // namespace sluice::collective
