#include "core/tensor/merge_rows.h"

#include <map>
#include <set>
#include <vector>

#include "core/hash.h"
#include "tests/support/testing.h"

namespace sluice::test {
namespace {

TEST(MergeRows, NumbersIdsInTheOrderOfFirstAppearance) {
  const std::vector<int64_t> first = {7, -1, 7}, second = {0, -1};
  const std::vector<std::span<const int64_t>> lists = {first, {}, second};
  const DistinctIds distinct = Must(FindDistinctIds(lists, MemoryBudget()));
  EXPECT_EQ(std::vector(distinct.ids.begin(), distinct.ids.end()),
            (std::vector<int64_t>{7, -1, 0}));
  EXPECT_EQ(std::vector(distinct.positions.begin(), distinct.positions.end()),
            (std::vector<uint32_t>{0, 1, 0, 2, 1}));
}

TEST(MergeRows, NumbersManyIdsOnSeveralThreads) {
  ThreadPool pool(5);
  for (const uint64_t range : {uint64_t{1}, uint64_t{20000}, UINT64_MAX}) {
    std::vector<int64_t> ids(50001);
    for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int64_t>(Mix(i) % range);
    const std::span<const int64_t> all = ids;
    const std::vector<std::span<const int64_t>> lists = {all.first(7), {}, all.subspan(7)};
    const DistinctIds distinct = Must(FindDistinctIds(lists, MemoryBudget(), &pool));
    EXPECT_EQ(distinct.ids.size(), std::set(ids.begin(), ids.end()).size());
    for (size_t i = 0; i < ids.size(); ++i) {
      ASSERT_EQ(distinct.ids[distinct.positions[i]], ids[i]);
      ASSERT_TRUE(distinct.has_repeats() || distinct.positions[i] == i);
    }
  }
}

TEST(MergeRows, CombinesInTheOrderGivenOnAnyNumberOfThreads) {
  // The arithmetic is a hash chain, which any other order of the rows would change.
  std::vector<int64_t> ids(60000), values(ids.size());
  std::map<int64_t, uint64_t> expected;
  for (size_t i = 0; i < ids.size(); ++i) {
    ids[i] = static_cast<int64_t>(Mix(i) % 30000);
    values[i] = static_cast<int64_t>(i);
    const auto [sum, is_first] = expected.try_emplace(ids[i], i);
    if (!is_first) sum->second = Mix(sum->second) + i;
  }
  const auto combine = [](size_t, std::span<const RowPair> pairs) {
    for (const RowPair& row : pairs) {
      uint64_t& sum = *reinterpret_cast<uint64_t*>(row.to);
      sum = (row.first ? 0 : Mix(sum)) + *reinterpret_cast<const uint64_t*>(row.from);
    }
  };
  const std::span<const int64_t> list = ids;
  const DistinctIds distinct = Must(FindDistinctIds({&list, 1}, MemoryBudget()));
  ASSERT_EQ(distinct.ids.size(), expected.size());
  const std::byte* data = std::as_bytes(std::span(values)).data();
  const std::vector<RowList> lists = {{data, 8, 1000}, {data + 8000, 8, 59000}};
  for (const int threads : {0, 3}) {
    ThreadPool pool(threads);
    const LoDTensor sums =
        Must(MergeRows(lists, distinct.positions, DType::kInt64, {std::ssize(distinct.ids)},
                       combine, MemoryBudget(), &pool));
    for (size_t i = 0; i < distinct.ids.size(); ++i) {
      ASSERT_EQ(sums.span<uint64_t>()[i], expected[distinct.ids[i]]);
    }
  }
}

}  // namespace
}  // namespace sluice::test
