#include <thread>

#include "tests/params/helpers.h"

namespace sluice::test {
namespace {

using Change = std::unique_ptr<PreparedChange>;

Change PrepareStep(Parameter& parameter, const Variable& gradient, ThreadPool& pool = NoThreads()) {
  return Must(
      parameter.PrepareUpdate(UpdateKind::kOptimizerStep, std::array{Gradient{gradient}}, pool));
}

Ids AbsentAmong(Table& table, const Ids& ids) {
  Ids absent;
  EXPECT_OK(table.ReadRows(ids, NoThreads(), &absent));
  return absent;
}

// Takes all that is left of a budget for as long as it lives.
Buffer UseUp(const MemoryBudget& budget) {
  return Must(budget.Allocate(budget.limit() - budget.used()));
}

TEST(PreparedChange, DroppedLeavesADenseBlockAsItWas) {
  for (const Optimizer& optimizer : AllOptimizers()) {
    auto block = NewDense(Noise({6, 5}, 0), optimizer);
    auto twin = NewDense(Noise({6, 5}, 0), optimizer);
    for (const Variable& gradient :
         {Variable(Noise({6, 5}, 1)), Variable(NoisyRows({4, 1, 4}, 5, 2))}) {
      PrepareStep(*block, gradient).reset();
      const DenseSnapshot held = block->Snapshot();
      PrepareStep(*block, gradient).reset();
      EXPECT_EQ(block->steps(), twin->steps());
      EXPECT_TRUE(Same(ValueOf(*block), ValueOf(*twin)));
      // The next step shows that the optimizer's state is untouched too.
      PrepareStep(*block, gradient)->Commit(NoThreads());
      ASSERT_OK(CheckAndApply(*twin, {{gradient}}));
      EXPECT_TRUE(Same(ValueOf(*block), ValueOf(*twin))) << Describe(optimizer);
    }
  }
}

TEST(PreparedChange, DroppedLeavesATableAsItWas) {
  ThreadPool threads(2);
  for (const int admit_after : {1, 2, 3}) {
    for (const bool under_snapshot : {false, true}) {
      const TableOptions options{.width = 3,
                                 .optimizer = Adam{},
                                 .admit_after = admit_after,
                                 .evict_after_idle_steps = admit_after - 1};
      auto table = NewTable(options);
      auto twin = NewTable(options);
      // Enough new ids to be admitted on several threads.
      const Ids old_ids = Sequence(0, 300), ids = Sequence(150, 9000);
      const SelectedRows gradient = NoisyRows(ids, 3, 0);
      for (Table* one : {table.get(), twin.get()}) {
        ASSERT_OK(one->Lookup(old_ids, true, threads));
        ASSERT_OK(one->Apply({}, threads));
      }
      const auto snapshot = under_snapshot ? table->Snapshot() : nullptr;
      const Ids absent = AbsentAmong(*table, ids);
      const RowUse use{ids, absent};
      ASSERT_NE(Must(table->PrepareUse({&use, 1}, threads)), nullptr);
      PrepareStep(*table, gradient, threads).reset();
      EXPECT_EQ(table->rows(), twin->rows());
      EXPECT_EQ(AbsentAmong(*table, ids), absent);
      const Contents before = ContentsOf(*twin->Snapshot());
      EXPECT_EQ(ContentsOf(*table->Snapshot()), before);

      for (Table* one : {table.get(), twin.get()}) {
        ASSERT_OK(one->Lookup(ids, true, one == table.get() ? threads : NoThreads()));
        ASSERT_OK(CheckAndApply(*one, {{gradient}}));
      }
      EXPECT_EQ(ContentsOf(*table->Snapshot()), ContentsOf(*twin->Snapshot()));
      if (snapshot != nullptr) {
        EXPECT_EQ(ContentsOf(*snapshot), before);
      }
    }
  }
}

TEST(PreparedChange, RefusedAtAFullBudgetLeavesATableAsItWas) {
  ThreadPool threads(2);
  const MemoryBudget budget(2 * kMiB);
  auto table = NewTable({.width = 64}, budget);
  const SelectedRows old_rows = NoisyRows(Sequence(0, 100), 64, 0);
  ASSERT_OK(CheckAndApply(*table, {{old_rows}}));
  const Contents before = ContentsOf(*table->Snapshot());
  EXPECT_ERROR(CheckAndApply(*table, {{NoisyRows(Sequence(0, 9000), 64, 0)}}, threads),
               kResourceExhausted, "cannot grow");
  EXPECT_EQ(table->rows(), 100);
  EXPECT_EQ(ContentsOf(*table->Snapshot()), before);
  EXPECT_OK(CheckAndApply(*table, {{old_rows}}));
  table.reset();
  EXPECT_EQ(budget.used(), 0);
}

TEST(PreparedChange, CommitsOnAnotherThreadWithNoBudgetLeft) {
  const TableOptions options{.width = 4,
                             .optimizer = Adam{},
                             .max_bytes = 100 * kKiB,
                             .when_full = TableOptions::WhenFull::kEvict};
  const MemoryBudget budget(4 * kMiB);
  auto table = NewTable(options, budget);
  auto block = Must(DenseBlock::Create(Noise({3000, 4}, 0), 0, 3000, Adam{}, budget));
  auto free_table = NewTable(options);
  auto free_block = NewDense(Noise({3000, 4}, 0), Adam{});
  for (int step = 0; step < 2; ++step) {
    const auto gradient = [step] {
      return NoisyRows(Sequence(500 * step, 2000 + 500 * step), 4, step);
    };
    // The snapshots make both parameters copy what they write. The gradients die before the commit.
    const auto held = std::pair(table->Snapshot(), block->Snapshot());
    const std::array changes = {PrepareStep(*block, gradient()), PrepareStep(*table, gradient())};
    const Buffer rest = UseUp(budget);
    EXPECT_EQ(table->steps() + block->steps(), 2 * step);
    EXPECT_EQ(table->rows(), free_table->rows());
    std::thread([&] {
      for (const Change& change : changes) change->Commit(NoThreads());
    }).join();
    ASSERT_OK(CheckAndApply(*free_table, {{gradient()}}));
    ASSERT_OK(CheckAndApply(*free_block, {{gradient()}}));
  }
  EXPECT_EQ(ContentsOf(*table->Snapshot()), ContentsOf(*free_table->Snapshot()));
  EXPECT_TRUE(Same(ValueOf(*block), ValueOf(*free_block)));
}

TEST(PreparedChange, SeveralUsesActAsLookupsOneAfterAnother) {
  const TableOptions options{.width = 2, .admit_after = 3};
  auto together = NewTable(options);
  auto apart = NewTable(options);
  // Id 1 is in three lookups and gets a row. Id 2 is listed three times, but in two lookups.
  const std::vector<Ids> lookups = {{1, 2, 2, 3}, {2, 1}, {4, 1}, {1}};
  std::vector<RowUse> uses;
  for (const Ids& ids : lookups) {
    uses.push_back({ids, ids});
    ASSERT_OK(apart->Lookup(ids, true, NoThreads()));
  }
  Must(together->PrepareUse(uses, NoThreads()))->Commit(NoThreads());
  EXPECT_EQ(AbsentAmong(*together, {4, 1, 2, 2}), (Ids{4, 2, 2}));
  for (Table* table : {together.get(), apart.get()}) table->KeepSightings();
  const Contents expected = ContentsOf(*apart->Snapshot());
  EXPECT_EQ(ContentsOf(*together->Snapshot()).rows, expected.rows);
  EXPECT_EQ(ContentsOf(*together->Snapshot()).candidates, expected.candidates);
}

TEST(PreparedChange, IsNullWhenALookupLeavesNothingToRecord) {
  const Ids ids = {0, 1};
  const RowUse use{ids, {}};
  auto table = NewTable({.width = 2});
  ASSERT_OK(table->Lookup(ids, true, NoThreads()));
  EXPECT_EQ(Must(table->PrepareUse({&use, 1}, NoThreads())), nullptr);
  EXPECT_EQ(Must(NewDense(Ramp({2, 2}), Sgd{})->PrepareUse({&use, 1}, NoThreads())), nullptr);
}

}  // namespace
}  // namespace sluice::test
