#pragma once

#include <cstdint>
#include <span>

#include "absl/status/statusor.h"
#include "core/memory/memory_budget.h"
#include "core/thread/thread_pool.h"
#include "sluice/tensor.h"

namespace sluice {

struct DistinctIds {
  bool has_repeats() const { return ids.size() < positions.size(); }
  // `ids` as an int64 tensor that shares their memory.
  LoDTensor IdsAsTensor() const;

  // Each id once.
  std::span<int64_t> ids;
  // For each id given, where it is in `ids`.
  std::span<uint32_t> positions;
  // Holds both.
  Buffer memory;
};

// Reads the lists as if they were one. The ids come in the order of their first appearance, unless
// there are repeats and `pool` is not null.
absl::StatusOr<DistinctIds> FindDistinctIds(std::span<const std::span<const int64_t>> lists,
                                            const MemoryBudget& budget, ThreadPool* pool = nullptr);

// Sorts the indexes of `positions` by their elements, and keeps equal ones in order. Those that
// hold p begin at order[starts[p]]. `starts` has an element for each distinct id, and any further
// one becomes the end.
void GroupByPosition(std::span<const uint32_t> positions, std::span<int64_t> starts,
                     std::span<int64_t> order);

}  // namespace sluice
