#pragma once

#include <algorithm>
#include <span>

#include "core/memory/memory_budget.h"
#include "core/tensor/merge_rows.h"
#include "core/thread/thread_pool.h"
#include "params/gradient.h"
#include "params/kernels.h"
#include "params/optimizers.h"
#include "params/parameter.h"

// What dense parameters and tables both do with gradients before an optimizer sees them.
namespace sluice::params {

// Scattered rows go to the kernels this many at a time.
inline constexpr int64_t kRowBatch = 512;

// Calls body(begin, end) on pieces of [0, rows) of at most kRowBatch, across `pool` if that is not
// null.
template <typename Body>
void ForRowBatches(ThreadPool* pool, int64_t rows, int64_t width, const Body& body) {
  const auto run = [&body](int64_t begin, int64_t end) {
    for (; begin < end; begin += kRowBatch) body(begin, std::min(end, begin + kRowBatch));
  };
  const int64_t grain = RowGrain(width);
  pool != nullptr&& rows > grain ? pool->ParallelFor(rows, grain, run) : run(0, rows);
}

inline bool IsTrainingFloat(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

// Uninitialised, and charged to `budget`.
absl::StatusOr<LoDTensor> AllocateIn(const MemoryBudget& budget, DType dtype, Dims dims);

// As ConvertFloats, into memory that is charged to `budget`. Requires two training float types.
absl::StatusOr<LoDTensor> ConvertIn(const MemoryBudget& budget, const LoDTensor& tensor, DType to);

// `rows` are float32.
absl::StatusOr<RowPointers> PointAtCopies(LoDTensor rows, const MemoryBudget& budget);

Term TermOf(const Gradient& gradient);

// The bytes of a gradient's elements and row ids.
uint64_t BytesOf(const Variable& gradient);

// Checks the place, dtype and finiteness of a gradient's elements.
absl::Status CheckElements(const LoDTensor& values, ElementCheck how = {});
// The same, and that the rows have `width` elements.
absl::Status CheckSparse(const SelectedRows& gradient, int64_t width, ElementCheck how);
// Height 0 is no bound.
absl::Status CheckHeight(std::span<const int64_t> ids, int64_t height);

// MergeRows with the arithmetic of gradients: each list of rows is a term of any training float
// type, which is multiplied by its weight and summed in float32.
absl::StatusOr<LoDTensor> SumRows(std::span<const Gradient> gradients,
                                  std::span<const uint32_t> positions, Dims dims,
                                  const MemoryBudget& budget, ThreadPool* pool);

// The sum of a step's sparse gradients: weight * row(i) belongs to distinct.ids[i].
struct MergedRows {
  const float* row(int64_t i, int64_t width) const {
    return reinterpret_cast<const float*>(values.data()) + i * width;
  }

  DistinctIds distinct;
  // float32.
  Buffer values;
  float weight = 1;
};

// Requires SelectedRows. One float32 gradient without repeats is passed on with no copy.
absl::StatusOr<MergedRows> MergeGradients(std::span<const Gradient> gradients, int64_t width,
                                          const MemoryBudget& budget, ThreadPool& pool);

// Replaces several gradients by one that gives an update the same bits. A mixture of dense and
// sparse ones stays as it is.
absl::Status SumGradients(std::vector<Gradient>& gradients, int64_t width,
                          const MemoryBudget& budget, ThreadPool& pool);

}  // namespace sluice::params
