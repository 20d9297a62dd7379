#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/memory/memory_budget.h"
#include "core/tensor/distinct_ids.h"
#include "core/thread/thread_pool.h"
#include "sluice/tensor.h"

// Merges the rows that have the same id, in host memory. Servers, clients and collectives all do it
// with FindDistinctIds and MergeRows, and bring only their own arithmetic.
namespace sluice {

// How many rows of `width` elements are worth handing to another thread.
inline int64_t RowGrain(int64_t width) {
  return std::clamp<int64_t>((1 << 17) / std::max<int64_t>(width, 1), 1, 4096);
}

// Consecutive rows to be merged.
struct RowList {
  const std::byte* data;
  size_t row_bytes;
  size_t rows;
};

// A row of a list, and the row of the result that it belongs to.
struct RowPair {
  const std::byte* from;
  std::byte* to;
  // Whether this is the first row of its sum, so that `to` is still uninitialised.
  bool first;
};

// The arithmetic of a merge, for rows of list number `list`. For each pair in order, it sets `to`
// from `from` if the pair is a first one, and otherwise adds `from` to `to`.
using CombineRows = absl::FunctionRef<void(size_t list, std::span<const RowPair> pairs)>;

// Returns a tensor whose row r is the sum of the rows that `positions` sends to r. `positions` has
// an element for each row of each list, and must name every row of the result.
//
// The rows of a sum are added in the order given, so the bits do not depend on `pool`, which may be
// null.
absl::StatusOr<LoDTensor> MergeRows(std::span<const RowList> lists,
                                    std::span<const uint32_t> positions, DType dtype, Dims dims,
                                    CombineRows combine, const MemoryBudget& budget,
                                    ThreadPool* pool);

}  // namespace sluice
