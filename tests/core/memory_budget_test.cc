#include "core/memory/memory_budget.h"

#include <latch>

#include "core/thread/parallel.h"
#include "tests/support/testing.h"

namespace sluice::test {
namespace {

TEST(MemoryBudget, IdleBlocksStayOnlyInTheRoomThatNothingElseUses) {
  const MemoryBudget budget(10 * kMiB);
  const void* first = Must(budget.Allocate(8 * kMiB)).data();
  EXPECT_EQ(budget.pool_usage().idle_bytes, 8 * kMiB);
  EXPECT_EQ(Must(budget.Allocate(8 * kMiB)).data(), first);
  const MemoryBudget::Lease beside = Must(budget.Hold(2 * kMiB));
  EXPECT_EQ(budget.pool_usage().idle_bytes, 8 * kMiB);
  const MemoryBudget::Lease instead = Must(budget.Hold(1));
  EXPECT_EQ(budget.pool_usage().idle_bytes, 0);
}

TEST(MemoryBudget, OverheadBeyondItsAllowanceTakesRoomFromData) {
  const MemoryBudget budget(1000);
  ASSERT_OK(budget.ChargeOverhead(MemoryBudget::kOverheadAllowance + 300));
  EXPECT_EQ(budget.used(), 300);
  EXPECT_ERROR(budget.Charge(701), kResourceExhausted, "--max-memory");
  ASSERT_OK(budget.Charge(700));
  EXPECT_ERROR(budget.ChargeOverhead(50, 49), kResourceExhausted, "--max-memory");
  ASSERT_OK(budget.ChargeOverhead(50, 50));
  EXPECT_EQ(budget.overdrawn(), 50);
}

TEST(MemoryBudget, SharedWorkCountsForTheThreadThatBeganIt) {
  const MemoryBudget budget(kGiB);
  ThreadPool pool(3);
  std::vector<Buffer> buffers(8);
  {
    const MemoryBudget::Spending spending({.yields = true});
    std::latch both_threads(2);
    ASSERT_OK(RunTasks(&pool, std::ssize(buffers), [&](int64_t i) {
      if (i < 2) both_threads.arrive_and_wait();
      ASSIGN_OR_RETURN(buffers[i], budget.Allocate(kMiB));
      return absl::OkStatus();
    }));
    EXPECT_EQ(budget.yielding_bytes(), 8 * kMiB);
  }
  EXPECT_EQ(budget.yielding_bytes(), 0);
}

TEST(MemoryBudget, OnlyWorkThatDoesNotYieldReclaims) {
  const MemoryBudget budget(1000);
  MemoryBudget::Lease readers = Must(budget.Hold(800));
  uint64_t asked = 0;
  budget.set_reclaim([&](const MemoryBudget::Shortfall& shortfall) {
    asked = shortfall();
    readers = {};
    const MemoryBudget::Spending spending({.yields = true});
    EXPECT_ERROR(budget.Charge(501), kResourceExhausted, "--max-memory");
  });
  {
    const MemoryBudget::Spending spending({.yields = true});
    EXPECT_ERROR(budget.Charge(500), kResourceExhausted, "--max-memory");
  }
  EXPECT_EQ(asked, 0);
  const MemoryBudget::Spending spending({.promised = true});
  EXPECT_OK(budget.Charge(500));
  EXPECT_EQ(asked, 300);
  EXPECT_EQ(budget.used(), 500);
}

}  // namespace
}  // namespace sluice::test
