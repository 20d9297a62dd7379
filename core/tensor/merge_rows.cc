#include "core/tensor/merge_rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>
#include <vector>

#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/shape.h"

namespace sluice {
namespace {

// A hash table of up to this many slots lies on the stack, and in the processor's first cache.
constexpr uint64_t kSmallHashSlots = 4096;
// Rows go to the arithmetic this many at a time.
constexpr size_t kPairBatch = 256;

// Fills `ids` and `positions`, and returns the number of distinct ids. `slots` is a hash table with
// open addressing, whose size is a power of two.
template <bool kPrefetch>
size_t NumberIds(std::span<const std::span<const int64_t>> lists, std::span<int32_t> slots,
                 int64_t* ids, uint32_t* positions) {
  constexpr size_t kAhead = 16;
  // Random, so that no set of ids is slow every time.
  static const uint64_t random = RandomId() | 1;
  const auto home = [multiplier = random, shift = 64 - std::countr_zero(slots.size())](int64_t id) {
    return Mix(id) * multiplier >> shift;
  };
  std::memset(slots.data(), 0xff, slots.size_bytes());
  int32_t count = 0;
  for (const auto list : lists) {
    for (size_t i = 0; i < list.size(); ++i) {
      if (kPrefetch && i + kAhead < list.size()) __builtin_prefetch(&slots[home(list[i + kAhead])]);
      const int64_t id = list[i];
      uint64_t at = home(id);
      while (slots[at] >= 0 && ids[slots[at]] != id) at = (at + 1) & (slots.size() - 1);
      if (slots[at] < 0) {
        ids[count] = id;
        slots[at] = count++;
      }
      *positions++ = slots[at];
    }
  }
  return count;
}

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

LoDTensor DistinctIds::IdsAsTensor() const {
  return *LoDTensor::Wrap(DType::kInt64, {std::ssize(ids)}, memory.Slice(0, ids.size_bytes()));
}

absl::StatusOr<DistinctIds> FindDistinctIds(std::span<const std::span<const int64_t>> lists,
                                            const MemoryBudget& budget) {
  size_t total = 0;
  for (const auto list : lists) total += list.size();
  if (total >= INT32_MAX) return ResourceExhausted(total, " ids are too many for one step");
  DistinctIds result;
  ASSIGN_OR_RETURN(result.memory, budget.Allocate(total * (sizeof(int64_t) + sizeof(uint32_t))));
  auto* ids = reinterpret_cast<int64_t*>(result.memory.data());
  result.positions = {reinterpret_cast<uint32_t*>(ids + total), total};
  // At most a third full, so that most first probes settle the matter.
  const uint64_t capacity = std::bit_ceil<uint64_t>(3 * total + 2);
  if (capacity <= kSmallHashSlots) {
    std::array<int32_t, kSmallHashSlots> slots;
    result.ids = {ids,
                  NumberIds<false>(lists, {slots.data(), capacity}, ids, result.positions.data())};
  } else {
    ASSIGN_OR_RETURN(const Buffer scratch, budget.Allocate(capacity * sizeof(int32_t)));
    const std::span slots(reinterpret_cast<int32_t*>(scratch.data()), capacity);
    result.ids = {ids, NumberIds<true>(lists, slots, ids, result.positions.data())};
  }
  return result;
}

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
