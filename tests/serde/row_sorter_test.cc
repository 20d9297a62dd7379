#include "serde/files/row_sorter.h"

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

template <typename T>
ByteSink AppendingTo(std::vector<T>& out) {
  return [&out](std::span<const std::byte> bytes) {
    const auto* first = reinterpret_cast<const T*>(bytes.data());
    out.insert(out.end(), first, first + bytes.size() / sizeof(T));
    return absl::OkStatus();
  };
}

// With 20 bytes a row, a run has two.
constexpr size_t kTwoRowRuns = 40;

TEST(RowSorter, MergesRunsAndKeepsTablesApart) {
  RowSorter sorter(/*output=*/"", kTwoRowRuns);
  std::vector<SortedRows> tables;
  for (const float state : {-1.0F, -2.0F}) {
    sorter.Begin(/*width=*/1, /*height=*/0);
    const std::vector<float> rows = {7, state, -3, state, 5, state, 9 * state, state, 0, state};
    ASSERT_OK(sorter.Add(std::vector<int64_t>{7, -3, 5, INT64_MIN, 0}, rows.data(), /*stride=*/2));
    tables.push_back(Must(sorter.Finish()));
  }
  for (const float first : {-9.0F, -18.0F}) {
    std::vector<int64_t> ids;
    std::vector<float> values;
    ASSERT_OK(tables[first == -18].ReadIds(AppendingTo(ids)));
    ASSERT_OK(tables[first == -18].ReadValues(AppendingTo(values)));
    EXPECT_THAT(ids, testing::ElementsAre(INT64_MIN, -3, 0, 5, 7));
    EXPECT_THAT(values, testing::ElementsAre(first, -3, 0, 5, 7));
  }
}

TEST(RowSorter, RefusesAnIdThatIsInTwoRuns) {
  RowSorter sorter(/*output=*/"", kTwoRowRuns);
  sorter.Begin(/*width=*/1, /*height=*/0);
  ASSERT_OK(sorter.Add(std::vector<int64_t>{4, 1, 2, 4}, std::vector<float>(4).data(), 1));
  EXPECT_ERROR(sorter.Finish(), kDataLoss, "id 4");
}

}  // namespace
}  // namespace sluice::test
