#pragma once

#include <span>

#include "core/memory/memory_budget.h"
#include "core/tensor/distinct_ids.h"
#include "params/parameter.h"
#include "sluice/variable.h"

namespace sluice {

// Cuts a list of ids into bags, each of which stands for the weighted sum of its ids' rows. Both
// tensors are in host memory.
struct Bags {
  int64_t count() const { return offsets.numel() - 1; }
  // Whether they fit a list of that many ids. Everything below requires it.
  absl::Status Check(int64_t ids) const;

  // int64. Bag b has the ids from offsets[b] to offsets[b + 1] - 1.
  LoDTensor offsets;
  // float32, one for each id. With none, they are all 1.
  LoDTensor weights;
};

namespace params {

// Both sum in the order of the ids, so their bits do not depend on `pool`.

// Returns float32 [bags, width]. `rows` are those of `distinct.ids`.
absl::StatusOr<LoDTensor> PoolRows(const Bags& bags, const DistinctIds& distinct,
                                   const RowPointers& rows, const MemoryBudget& budget,
                                   ThreadPool& pool);

// The gradient of each distinct id, from that of each bag, which is float32 [bags, width].
absl::StatusOr<SelectedRows> SpreadGradient(const Bags& bags, std::span<const int64_t> ids,
                                            const LoDTensor& gradient, const MemoryBudget& budget,
                                            ThreadPool& pool);

}  // namespace params
}  // namespace sluice
