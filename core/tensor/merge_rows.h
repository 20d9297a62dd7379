#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/memory/memory_budget.h"
#include "core/thread/thread_pool.h"
#include "sluice/tensor.h"

// Merges the rows that have the same id, in host memory. Servers, clients and collectives all do it
// with these two functions, and bring only their own arithmetic.
namespace sluice {

// How many rows of `width` elements are worth handing to another thread.
inline int64_t RowGrain(int64_t width) {
  return std::clamp<int64_t>((1 << 17) / std::max<int64_t>(width, 1), 1, 8192);
}

struct DistinctIds {
  bool has_repeats() const { return ids.size() < positions.size(); }
  // `ids` as an int64 tensor that shares their memory.
  LoDTensor IdsAsTensor() const;

  // Each id once, in the order of first appearance.
  std::span<int64_t> ids;
  // For each id given, where it is in `ids`.
  std::span<uint32_t> positions;
  // Holds both.
  Buffer memory;
};

// Reads the lists as if they were one.
absl::StatusOr<DistinctIds> FindDistinctIds(std::span<const std::span<const int64_t>> lists,
                                            const MemoryBudget& budget);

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
