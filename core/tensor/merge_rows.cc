#include "core/tensor/merge_rows.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/status.h"
#include "core/tensor/shape.h"

namespace sluice {
namespace {

// Rows go to the arithmetic this many at a time.
constexpr size_t kPairBatch = 256;

// Sums rows [begin, end) of the result, which starts at `sums`.
void MergeRange(std::span<const RowList> lists, const uint32_t* positions, size_t begin, size_t end,
                std::byte* sums, size_t sum_bytes, CombineRows combine) {
  std::vector<uint8_t> begun(end - begin);
  std::array<uint32_t, kPairBatch> rows;
  std::array<RowPair, kPairBatch> pairs;
  for (size_t number = 0; number < lists.size(); positions += lists[number++].rows) {
    const RowList list = lists[number];
    for (size_t row = 0; row < list.rows;) {
      // The processor could not foresee a branch on whether a row is this range's.
      size_t count = 0;
      for (; row < list.rows && count < kPairBatch; ++row) {
        rows[count] = row;
        count += positions[row] - begin < end - begin ? 1 : 0;
      }
      for (size_t i = 0; i < count; ++i) {
        const uint32_t position = positions[rows[i]];
        pairs[i] = {list.data + rows[i] * list.row_bytes, sums + position * sum_bytes,
                    std::exchange(begun[position - begin], 1) == 0};
      }
      combine(number, {pairs.data(), count});
    }
  }
}

}  // namespace

absl::StatusOr<LoDTensor> MergeRows(std::span<const RowList> lists,
                                    std::span<const uint32_t> positions, DType dtype, Dims dims,
                                    CombineRows combine, const MemoryBudget& budget,
                                    ThreadPool* pool) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, dims));
  ASSIGN_OR_RETURN(Buffer sums, budget.Allocate(bytes));
  if (bytes > 0) {
    const int64_t count = RowCount(dims);
    const int64_t width = RowWidth(dims);
    const auto merge = [&](int64_t begin, int64_t end) {
      MergeRange(lists, positions.data(), begin, end, sums.data(), bytes / count, combine);
    };
    // Each piece reads every position, so there is at most one piece a thread.
    const int64_t threads = pool != nullptr ? pool->size() + 1 : 1;
    const int64_t grain = std::max(RowGrain(width), count / threads + 1);
    count > grain ? pool->ParallelFor(count, grain, merge) : merge(0, count);
  }
  return LoDTensor::Wrap(dtype, std::move(dims), std::move(sums));
}

}  // namespace sluice
