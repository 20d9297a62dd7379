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
  std::array<RowPair, kPairBatch> pairs;
  for (size_t number = 0; number < lists.size(); ++number) {
    const RowList list = lists[number];
    const std::byte* from = list.data;
    for (size_t left = list.rows; left > 0;) {
      const std::span batch(positions, std::min(left, kPairBatch));
      RowPair* pair = pairs.data();
      for (const uint32_t position : batch) {
        if (position >= begin && position < end) {
          const bool first = std::exchange(begun[position - begin], 1) == 0;
          *pair++ = {from, sums + position * sum_bytes, first};
        }
        from += list.row_bytes;
      }
      combine(number, {pairs.data(), pair});
      positions += batch.size();
      left -= batch.size();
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
