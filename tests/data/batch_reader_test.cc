#include <algorithm>
#include <filesystem>
#include <set>

#include "tests/data/rows.h"
#include "tests/support/process.h"
#include "trainer/data/click_log.h"
#include "trainer/data/dataset_state.h"

namespace sluice::data {
namespace {

using test::Must;

// Each row has its own id, and the first half are the negatives.
std::string SortedByLabel(int rows) {
  std::string text = "name,y\n";
  for (int i = 0; i < rows; ++i) text += Cat("n", i, ",", i >= rows / 2, i % 7 ? "\n" : "\r\n\n");
  return text;
}

Dataset SortedDataset(int rows) { return Must(Dataset::Parse("sorted", SortedByLabel(rows))); }

TEST(BatchReader, AnEpochHasEveryRowOnceWithAnyWindow) {
  const Dataset dataset = SortedDataset(1001);
  for (const int64_t window : {1, 32, 100, 500, 65536}) {
    const std::vector<Row> rows = EpochRows(dataset, {.batch = 37, .window_rows = window});
    std::set<int64_t> ids;
    for (const Row& row : rows) ids.insert(row.ids[0]);
    EXPECT_EQ(rows.size(), 1001);
    EXPECT_EQ(ids.size(), 1001);
    EXPECT_EQ(EpochRows(dataset, {.shuffle = false, .window_rows = window}), EpochRows(dataset));
  }
}

TEST(BatchReader, RanksTogetherSeeTheBatchOfOneRank) {
  const Dataset dataset = SortedDataset(1001);
  BatchReader alone = Must(BatchReader::Create(dataset, {.batch = 30, .window_rows = 200}));
  std::vector<BatchReader> ranks;
  for (const int rank : {0, 1, 2}) {
    ranks.push_back(Must(
        BatchReader::Create(dataset, {.batch = 10, .rank = rank, .world = 3, .window_rows = 200})));
  }
  ASSERT_EQ(ranks[2].steps_per_epoch(), 34);
  for (int step = 0; step < 34; ++step) {
    std::vector<Row> expected;
    std::vector<Row> together;
    AppendRows(Must(alone.Read(1, step)), expected);
    for (BatchReader& rank : ranks) AppendRows(Must(rank.Read(1, step)), together);
    ASSERT_EQ(together, expected);
  }
  const Batch empty = Must(ranks[2].Read(1, 33));
  EXPECT_EQ(empty.global_rows, 11);
  EXPECT_EQ(empty.dense.dims(), (Dims{0, 1}));
  EXPECT_EQ(empty.ids.lod(), (LoD{{0}, {0}}));
}

TEST(BatchReader, StartsAtAnyStep) {
  const Dataset dataset = SortedDataset(1000);
  const BatchOptions options = {.batch = 50, .seed = 3, .window_rows = 128};
  const std::vector<Row> epoch = EpochRows(dataset, options, 2);
  BatchReader reader = Must(BatchReader::Create(dataset, options));
  for (const int step : {13, 2, 19}) {
    ASSERT_OK(reader.Read(0, step));
    std::vector<Row> rows;
    AppendRows(Must(reader.Read(2, step)), rows);
    EXPECT_EQ(rows, std::vector(epoch.begin() + step * 50, epoch.begin() + (step + 1) * 50));
  }
  EXPECT_ERROR(reader.Read(0, 20), kOutOfRange, "step 20");
}

TEST(BatchReader, SeedAndEpochChangeTheOrder) {
  const Dataset dataset = SortedDataset(200);
  EXPECT_NE(EpochRows(dataset, {.seed = 1}), EpochRows(dataset, {.seed = 2}));
  EXPECT_NE(EpochRows(dataset, {.seed = 1}), EpochRows(dataset, {.seed = 1}, 1));
}

TEST(BatchReader, MixesAFileSortedByLabelThatIsLargerThanTheWindow) {
  const std::vector<Row> rows = EpochRows(SortedDataset(20'000), {.window_rows = 2048});
  for (auto batch = rows.begin(); batch != rows.end(); batch += 200) {
    const auto positives = std::count_if(batch, batch + 200, [](auto& row) { return row.label; });
    EXPECT_NEAR(positives, 100, 50);
  }
}

TEST(BatchReader, KeepsIdsInTheGivenSpace) {
  for (const Row& row : EpochRows(SortedDataset(100), {.id_space = 7})) {
    EXPECT_THAT(row.ids[0], testing::AllOf(testing::Ge(0), testing::Lt(7)));
  }
}

TEST(BatchReader, RefusesBadOptions) {
  EXPECT_ERROR(BatchReader::Create(SortedDataset(9), {.batch = 0}), kInvalidArgument, "batch");
  EXPECT_ERROR(BatchReader::Create(SortedDataset(9), {.rank = 1}), kInvalidArgument, "rank 1");
}

TEST(BatchReader, NoticesAFileThatChanges) {
  const test::TempDir folder;
  test::WriteFile(folder / "a.csv", SortedByLabel(100));
  BatchReader reader = Must(BatchReader::Create(Must(Dataset::Open({folder / "a.csv"})), {}));
  test::WriteFile(folder / "a.csv", SortedByLabel(50));
  EXPECT_ERROR(reader.Read(0, 0), kDataLoss, "a.csv", "changed");
  test::WriteFile(folder / "a.csv", std::string(5000, 'x'));
  EXPECT_ERROR(reader.Read(0, 0), kDataLoss, "a.csv", "changed");
}

TEST(BlockIndex, StaysBoundedAndExact) {
  BlockIndex index(8);
  for (int64_t row = 0; row < 100'000; ++row) index.AddRow(row * 10);
  ASSERT_LT(index.offsets().size(), 8);
  int64_t rows = 0;
  for (int block = 0; block < index.offsets().size(); rows += index.RowsIn(block++)) {
    EXPECT_EQ(index.offsets()[block], rows * 10);
  }
  EXPECT_EQ(rows, 100'000);
}

TEST(ClickLog, IsOneFixedStreamWithBothClasses) {
  const std::string later = GenerateClickLog(5, 5);
  EXPECT_TRUE(GenerateClickLog(0, 10).ends_with(later.substr(later.find('\n'))));
  const ClickLog log = Must(OpenClickLog(2000, 500));
  EXPECT_EQ(log.train.schema().Describe(), "3 numeric and 4 categorical columns");
  EXPECT_EQ(log.test.rows(), 500);
  EXPECT_NEAR(log.train.positive_rows(), 600, 400);
}

TEST(Adult, ReadsBothFiles) {
  if (!std::filesystem::exists(test::DataFile("adult"))) GTEST_SKIP() << "no Adult data";
  const ReadOptions options = {.positive = ">50K"};
  const Dataset train = Must(Dataset::Open({test::DataFile("adult/adult.data")}, options));
  const Dataset held_out =
      Must(Dataset::OpenLike(train.schema(), {test::DataFile("adult/adult.test")}, options));
  EXPECT_EQ(train.schema().Describe(), "6 numeric and 8 categorical columns");
  EXPECT_EQ(train.positive_rows(), 7841);
  EXPECT_EQ(held_out.positive_rows(), 3846);
  EXPECT_EQ(EpochRows(train, {}).size(), 32561);
  EXPECT_EQ(EpochRows(held_out).size(), 16281);
}

}  // namespace
}  // namespace sluice::data
