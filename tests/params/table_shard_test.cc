#include <chrono>
#include <future>

#include "tests/params/helpers.h"

namespace sluice::test {
namespace {

Ids IdsOfShard(int shard, size_t count) {
  Ids ids;
  for (int64_t id = 0; ids.size() < count; ++id) {
    if (ShardOf(id) == shard) ids.push_back(id);
  }
  return ids;
}

TEST(TableShard, WorkGoesOnWhileAnotherShardIsLocked) {
  auto table = NewTable({.width = 2, .init_scale = 0});
  const Ids locked = IdsOfShard(3, 4), other = IdsOfShard(200, 4);
  const auto change = Must(table->PrepareUpdate(
      UpdateKind::kAddDeltas, std::array{Gradient{Rows(locked, Ramp({4, 2}))}}, NoThreads()));
  auto reader = std::async(std::launch::async,
                           [&] { return Must(table->Lookup(locked, false, NoThreads())); });

  // Each of these would hang if it waited for shard 3, or for the reader that does.
  EXPECT_OK(table->Lookup(other, true, NoThreads()));
  EXPECT_EQ(table->rows(), 4);
  const ShardImage image = Must(table->ExportShard(200));
  table->DropShard(200);
  EXPECT_OK(table->ImportShard(200, image));
  EXPECT_EQ(reader.wait_for(std::chrono::seconds(0)), std::future_status::timeout);

  change->Commit(NoThreads());
  EXPECT_TRUE(Same(reader.get(), Ramp({4, 2})));
  EXPECT_EQ(table->rows(), 8);
}

TEST(TableShard, MovesAloneAndTrainsOnWithTheSameBits) {
  constexpr int kMoved = 77;
  const TableOptions options{
      .width = 3, .optimizer = Adam{}, .admit_after = 2, .evict_after_idle_steps = 3};
  // More ids than one index segment or one page of rows holds.
  const Ids moved = IdsOfShard(kMoved, 2000), staying = IdsOfShard(78, 50);
  const auto train = [](Table& table, const Ids& ids, int step) {
    const Ids batch(ids.begin() + step * std::ssize(ids) / 16,
                    ids.begin() + (step + 8) * std::ssize(ids) / 16);
    ASSERT_OK(table.Lookup(batch, true, NoThreads()));
    ASSERT_OK(CheckAndApply(table, {{NoisyRows(batch, 3, step)}}));
  };
  auto source = NewTable(options);
  auto reference = NewTable(options);
  for (int step = 0; step < 3; ++step) {
    ASSERT_OK(source->Lookup(staying, true, NoThreads()));
    for (Table* table : {source.get(), reference.get()}) train(*table, moved, step);
  }
  const LoDTensor staying_rows = Must(source->Lookup(staying, false, NoThreads()));

  const ShardImage image = Must(source->ExportShard(kMoved));
  source->DropShard(kMoved);
  auto target = Must(Table::Restore(options, source->steps(), MemoryBudget()));
  EXPECT_ERROR(target->ImportShard(5, image), kInvalidArgument, "not in shard 5");
  target->DropShard(5);
  ASSERT_OK(target->ImportShard(kMoved, image));

  EXPECT_TRUE(Same(Must(source->ReadAll()), Rows(staying, staying_rows)));
  EXPECT_EQ(source->rows(), 50);
  for (int step = 3; step < 8; ++step) {
    for (Table* table : {target.get(), reference.get()}) train(*table, moved, step);
  }
  EXPECT_EQ(target->rows(), reference->rows());
  EXPECT_EQ(ContentsOf(*target->Snapshot()), ContentsOf(*reference->Snapshot()));
}

TEST(TableShard, OnlyACommitOnItRaisesItsSequenceNumber) {
  auto table = NewTable({.width = 1});
  const auto sequences = [&] {
    return std::array{Must(table->ExportShard(1)).sequence, Must(table->ExportShard(2)).sequence};
  };
  const std::vector<Gradient> gradients = {{NoisyRows(IdsOfShard(1, 3), 1, 0)}};
  ASSERT_OK(table->Lookup(IdsOfShard(2, 3), true, NoThreads()));
  ASSERT_OK(table->Apply(gradients, NoThreads()));
  ASSERT_OK(table->Apply(gradients, NoThreads()));
  EXPECT_THAT(sequences(), testing::ElementsAre(2, 1));
  ASSERT_OK(table->Lookup(IdsOfShard(2, 3), true, NoThreads()));
  ASSERT_OK(table->PrepareUpdate(UpdateKind::kOptimizerStep, gradients, NoThreads()));
  EXPECT_THAT(sequences(), testing::ElementsAre(2, 1));
}

TEST(TableShard, EvictsTheSameRowsOnAnyNumberOfThreads) {
  const TableOptions options{
      .width = 1, .max_bytes = kShards * 100 * 32, .when_full = TableOptions::WhenFull::kEvict};
  ThreadPool threads(3);
  auto parallel = NewTable(options);
  auto serial = NewTable(options);
  const std::vector<Gradient> gradients = {{NoisyRows(Sequence(0, 70000), 1, 0)}};
  ASSERT_OK(parallel->Apply(gradients, threads));
  ASSERT_OK(serial->Apply(gradients, NoThreads()));
  EXPECT_EQ(parallel->rows(), kShards * (100 - 100 / 16));
  EXPECT_TRUE(Same(Must(parallel->ReadAll()), Must(serial->ReadAll())));
}

TEST(TableShard, SmallTablesStaySmall) {
  const MemoryBudget budget;
  auto table = NewTable({.width = 16}, budget);
  ASSERT_OK(table->Lookup(Sequence(0, 100), true, NoThreads()));
  EXPECT_LE(table->bytes(), 32 * kKiB);
  ASSERT_OK(table->Lookup(Sequence(0, 500), true, NoThreads()));
  EXPECT_LE(table->bytes(), 72 * kKiB);
  EXPECT_EQ(budget.used(), table->bytes());
}

}  // namespace
}  // namespace sluice::test
