#include "core/tensor/distinct_ids.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <vector>

#include "core/hash.h"
#include "core/status.h"

namespace sluice {
namespace {

using IdLists = std::span<const std::span<const int64_t>>;

// A hash table of up to this many slots lies on the stack, and in the processor's first cache.
constexpr uint64_t kSmallHashSlots = 4096;
// Sharing the work takes two more passes over the ids, which pays from this many threads on.
constexpr size_t kFewestIdClasses = 4;
constexpr size_t kMostIdClasses = 16;
constexpr size_t kIdsPerClass = 4096;

// Random, so that no set of ids is slow every time.
uint64_t IdMultiplier() {
  static const uint64_t random = RandomId() | 1;
  return random;
}

// Fills `ids` and `positions`, and returns the number of distinct ids. `slots` is a hash table with
// open addressing, whose size is a power of two.
template <bool kPrefetch>
size_t NumberIds(IdLists lists, std::span<int32_t> slots, int64_t* ids, uint32_t* positions) {
  constexpr size_t kAhead = 16;
  const auto home = [multiplier = IdMultiplier(), shift = 64 - std::countr_zero(slots.size())](
                        int64_t id) { return Mix(id) * multiplier >> shift; };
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

// Calls visit(i, id) for elements [begin, end) of the lists, read as one.
template <typename Visit>
void ForEachListedId(IdLists lists, size_t begin, size_t end, const Visit& visit) {
  size_t first = 0;
  for (const auto list : lists) {
    const size_t stop = std::min(end, first + list.size());
    for (size_t i = std::max(begin, first); i < stop; ++i) visit(i, list[i - first]);
    first += list.size();
  }
}

// For ids without repeats.
void KeepListedOrder(IdLists lists, size_t begin, size_t end, const DistinctIds& result) {
  ForEachListedId(
      lists, begin, end,
      [ids = result.ids.data(), positions = result.positions.data()](size_t i, int64_t id) {
        ids[i] = id;
        positions[i] = i;
      });
}

// Numbers ids on several threads, with no table that two of them share. The input is cut into
// ranges, and the ids fall into as many classes by a hash. Each range is sorted by class, each
// class is numbered by itself, and each range then collects its numbers.
class ClassNumbering {
 public:
  // `result.ids` has room for all the ids.
  ClassNumbering(IdLists lists, size_t classes, DistinctIds& result)
      : lists_(lists), classes_(classes), total_(result.positions.size()), result_(result) {}

  absl::Status Run(const MemoryBudget& budget, ThreadPool& pool) {
    const auto for_each = [&](auto method) {
      pool.ParallelFor(classes_, 1, [&](int64_t i, int64_t) { (this->*method)(i); });
    };
    for_each(&ClassNumbering::SortRange);
    for (size_t c = 0; c < classes_; ++c) {
      size_t count = 0;
      for (size_t range = 0; range < classes_; ++range) {
        first_number_[range][c] = class_start_[c] + count;
        count += sorted_[range][c].size();
      }
      class_start_[c + 1] = class_start_[c] + count;
      slots_start_[c + 1] = slots_start_[c] + std::bit_ceil(2 * count + 2);
    }
    ASSIGN_OR_RETURN(const Buffer scratch,
                     budget.Allocate(total_ * (sizeof(int64_t) + sizeof(uint32_t)) +
                                     slots_start_[classes_] * sizeof(int32_t)));
    class_ids_ = reinterpret_cast<int64_t*>(scratch.data());
    numbers_ = reinterpret_cast<uint32_t*>(class_ids_ + total_);
    slots_ = reinterpret_cast<int32_t*>(numbers_ + total_);
    for_each(&ClassNumbering::NumberClass);
    std::partial_sum(distinct_start_.begin(), distinct_start_.end(), distinct_start_.begin());
    result_.ids = result_.ids.first(distinct_start_[classes_]);
    for_each(&ClassNumbering::CollectRange);
    return absl::OkStatus();
  }

 private:
  template <typename T>
  using ByClass = std::array<T, kMostIdClasses + 1>;

  size_t RangeStart(size_t range) const { return total_ * range / classes_; }
  auto Classifier() const {
    return [multiplier = IdMultiplier(), classes = classes_](int64_t id) {
      return (id * multiplier >> 32) * classes >> 32;
    };
  }

  void SortRange(size_t range) {
    const auto class_of = Classifier();
    const size_t begin = RangeStart(range);
    const size_t end = RangeStart(range + 1);
    ByClass<uint32_t> counts{};
    ForEachListedId(lists_, begin, end, [&](size_t, int64_t id) { ++counts[class_of(id)]; });
    ByClass<int64_t*> next = {result_.ids.data() + begin};
    for (size_t c = 0; c < classes_; ++c) {
      sorted_[range][c] = {next[c], counts[c]};
      next[c + 1] = next[c] + counts[c];
    }
    ForEachListedId(lists_, begin, end, [&](size_t, int64_t id) { *next[class_of(id)]++ = id; });
  }

  void NumberClass(size_t c) {
    ByClass<std::span<const int64_t>> lists;
    for (size_t range = 0; range < classes_; ++range) lists[range] = sorted_[range][c];
    distinct_start_[c + 1] =
        NumberIds<true>(lists, {slots_ + slots_start_[c], slots_ + slots_start_[c + 1]},
                        class_ids_ + class_start_[c], numbers_ + class_start_[c]);
  }

  // It also moves the ids of the class with the same number to their place.
  void CollectRange(size_t range) {
    const size_t begin = RangeStart(range);
    const size_t end = RangeStart(range + 1);
    if (!result_.has_repeats()) return KeepListedOrder(lists_, begin, end, result_);
    std::copy_n(class_ids_ + class_start_[range],
                distinct_start_[range + 1] - distinct_start_[range],
                result_.ids.data() + distinct_start_[range]);
    const auto class_of = Classifier();
    ByClass<size_t> next = first_number_[range];
    ForEachListedId(lists_, begin, end, [&](size_t i, int64_t id) {
      const size_t c = class_of(id);
      result_.positions[i] = distinct_start_[c] + numbers_[next[c]++];
    });
  }

  const IdLists lists_;
  const size_t classes_;
  const size_t total_;
  DistinctIds& result_;

  // By range and class: the ids, which lie in the result's memory, and where their numbers begin.
  ByClass<ByClass<std::span<const int64_t>>> sorted_;
  ByClass<ByClass<size_t>> first_number_{};
  // Where each class begins in `class_ids_` and `numbers_`, in `slots_`, and in the result.
  ByClass<size_t> class_start_{};
  ByClass<size_t> slots_start_{};
  ByClass<size_t> distinct_start_{};
  int64_t* class_ids_ = nullptr;
  uint32_t* numbers_ = nullptr;
  int32_t* slots_ = nullptr;
};

}  // namespace

LoDTensor DistinctIds::IdsAsTensor() const {
  return *LoDTensor::Wrap(DType::kInt64, {std::ssize(ids)}, memory.Slice(0, ids.size_bytes()));
}

absl::StatusOr<DistinctIds> FindDistinctIds(IdLists lists, const MemoryBudget& budget,
                                            ThreadPool* pool) {
  size_t total = 0;
  for (const auto list : lists) total += list.size();
  if (total >= INT32_MAX) return ResourceExhausted(total, " ids are too many for one step");
  DistinctIds result;
  ASSIGN_OR_RETURN(result.memory, budget.Allocate(total * (sizeof(int64_t) + sizeof(uint32_t))));
  auto* ids = reinterpret_cast<int64_t*>(result.memory.data());
  result.ids = {ids, total};
  result.positions = {reinterpret_cast<uint32_t*>(ids + total), total};
  const size_t threads = pool != nullptr ? pool->size() + 1 : 1;
  const size_t classes = std::min({total / kIdsPerClass, threads, kMostIdClasses});
  // At most a third full, so that most first probes settle the matter.
  const uint64_t capacity = std::bit_ceil<uint64_t>(3 * total + 2);
  if (lists.size() == 1 &&
      std::ranges::adjacent_find(lists[0], std::greater_equal()) == lists[0].end()) {
    KeepListedOrder(lists, 0, total, result);
  } else if (classes >= kFewestIdClasses) {
    RETURN_IF_ERROR(ClassNumbering(lists, classes, result).Run(budget, *pool));
  } else if (capacity <= kSmallHashSlots) {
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

void GroupByPosition(std::span<const uint32_t> positions, std::span<int64_t> starts,
                     std::span<int64_t> order) {
  std::ranges::fill(starts, 0);
  for (const uint32_t position : positions) ++starts[position];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int64_t i = std::ssize(positions); i-- > 0;) order[--starts[positions[i]]] = i;
}

}  // namespace sluice
