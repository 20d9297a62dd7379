#include "server/workers.h"

#include <future>
#include <thread>

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

class WorkersTest : public ::testing::Test {
 protected:
  static constexpr Work kShort = {Work::kShortBytes, true};
  static constexpr Work kLong = {Work::kShortBytes + 1, true};

  ~WorkersTest() override { backlog_.Close(); }

  bool RunsHere(Work work) {
    const auto thread = std::make_shared<std::promise<std::thread::id>>();
    workers_.Run(work, [thread] { thread->set_value(std::this_thread::get_id()); });
    return thread->get_future().get() == std::this_thread::get_id();
  }

  Backlog backlog_;
  Workers workers_{2, backlog_};
};

TEST_F(WorkersTest, OnlyShortWorkStaysAndOnlyWhereARequestArrived) {
  EXPECT_FALSE(RunsHere(kShort));
  const Workers::Arrival arrival;
  EXPECT_TRUE(RunsHere(kShort));
  EXPECT_FALSE(RunsHere(kLong));
}

TEST_F(WorkersTest, ManyShortTasksDoNotAddUpToALongOne) {
  const Workers::Arrival arrival;
  uint64_t stayed = 0;
  for (int i = 0; i < 10; ++i) stayed += RunsHere(kShort) ? kShort.bytes : 0;
  EXPECT_EQ(stayed, Workers::Arrival::kBytes);
}

TEST_F(WorkersTest, ShortWorkLeavesIfItCouldWaitForALongUpdate) {
  std::promise<void> go_on;
  workers_.Post(kLong, [&] { go_on.get_future().wait(); });
  const Workers::Arrival arrival;
  EXPECT_FALSE(RunsHere(kShort));
  EXPECT_TRUE(RunsHere({.bytes = 1, .locks_parameters = false}));
  go_on.set_value();
  backlog_.AwaitEmpty();
  EXPECT_TRUE(RunsHere(kShort));
}

TEST_F(WorkersTest, AWorkerKeepsItsOwnLongWorkButNotAnotherPools) {
  Workers other(1, backlog_);
  workers_.Post({}, [&] { EXPECT_TRUE(RunsHere(kLong)); });
  other.Post({}, [&] {
    EXPECT_TRUE(RunsHere(kShort));
    EXPECT_FALSE(RunsHere(kLong));
  });
  backlog_.AwaitEmpty();
}

}  // namespace
}  // namespace sluice::test
