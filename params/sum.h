#pragma once

#include <algorithm>
#include <span>

#include "core/memory/memory_budget.h"
#include "core/thread/thread_pool.h"
#include "params/gradient.h"
#include "params/kernels.h"

// What dense parameters and tables both do with gradients before an optimizer sees them.
namespace sluice::params {

// Scattered rows go to the kernels this many at a time.
inline constexpr int64_t kRowBatch = 512;

// How many rows are worth handing to another thread.
inline int64_t RowGrain(int64_t width) {
  return std::clamp<int64_t>((1 << 17) / std::max<int64_t>(width, 1), 1, 8192);
}

// Calls body(begin, end) on pieces of [0, rows) of at most kRowBatch, across the pool.
template <typename Body>
void ForRowBatches(ThreadPool& pool, int64_t rows, int64_t width, const Body& body) {
  pool.ParallelFor(rows, RowGrain(width), [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kRowBatch) body(begin, std::min(end, begin + kRowBatch));
  });
}

inline bool IsTrainingFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// Uninitialised, and charged to `budget`.
absl::StatusOr<LoDTensor> AllocateIn(const MemoryBudget& budget, DType dtype, Dims dims);

Term TermOf(const Gradient& gradient);

// The bytes of a gradient's elements and row ids.
uint64_t BytesOf(const Variable& gradient);

// Checks the place, dtype and finiteness of a gradient's elements.
absl::Status CheckElements(const LoDTensor& values, ThreadPool* pool = nullptr);
// The same, and that the rows have `width` elements.
absl::Status CheckSparse(const SelectedRows& gradient, int64_t width);
// Height 0 is no bound.
absl::Status CheckHeight(std::span<const int64_t> ids, int64_t height);

struct DistinctIds {
  // int64: each id once, in the order of first appearance.
  LoDTensor ids;
  // int64: for each id given, where it is in `ids`.
  LoDTensor positions;
};

absl::StatusOr<DistinctIds> Distinct(std::span<const std::span<const int64_t>> lists,
                                     const MemoryBudget& budget);

// weight * (row i of `values`) is the sum for ids[i], and no id repeats.
struct MergedRows {
  LoDTensor ids;     // int64
  LoDTensor values;  // float32
  float weight = 1;
};

// Requires SelectedRows. One float32 gradient without repeats is passed on with no copy.
absl::StatusOr<MergedRows> MergeRows(std::span<const Gradient> gradients, int64_t width,
                                     const MemoryBudget& budget, ThreadPool& pool);

}  // namespace sluice::params
