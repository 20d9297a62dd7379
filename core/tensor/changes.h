#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "core/tensor/delta.h"
#include "core/thread/thread_pool.h"

// Finds and applies deltas where the tensors are, in host memory or on a GPU, for many at once.
namespace sluice {

struct DeltaWorkers {
  // For tensors in host memory. It may be null.
  ThreadPool* pool = nullptr;
  // Work on a GPU follows what this holds, and is waited for. Without it, the bytes must be
  // settled.
  std::optional<Stream> stream;
};

// Two versions of a tensor, in the same place.
struct Comparison {
  DType dtype;
  Buffer now;
  Buffer before;
};

struct CheckedDelta {
  Delta delta;
  // Of the tensor that it leads to.
  uint64_t checksum = 0;
};

// Returns nothing for a tensor whose delta is not worthwhile, or finds no room in `budget`. With
// `catch_up`, each `before` equals its `now` afterwards.
absl::StatusOr<std::vector<std::optional<CheckedDelta>>> FindDeltas(
    std::span<const Comparison> tensors, bool catch_up, const MemoryBudget& budget,
    const DeltaWorkers& workers);

struct Patch {
  Buffer target;
  Delta delta;
};

// Applies each delta in place, and returns the checksums that the targets then have. Doing it again
// takes it back.
absl::StatusOr<std::vector<uint64_t>> ApplyDeltas(std::span<const Patch> patches,
                                                  const DeltaWorkers& workers);
absl::Status ApplyDeltasUnchecked(std::span<const Patch> patches, const DeltaWorkers& workers);

// The checksum that a box of a tensor in host memory would have as a tensor of its own.
uint64_t ChecksumOfBox(const Buffer& tensor, const BoxRuns& box, ThreadPool* pool);

}  // namespace sluice
