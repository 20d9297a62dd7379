#include "sluice/client.h"
#include "sluice/executor.h"
#include "sluice/server.h"
#include "tests/executor/helpers.h"

namespace sluice::test {
namespace {

// One trainer and its server, with the parameters "a" and "b".
class Exchanges : public ::testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"a", "b"}) ASSERT_OK(client_.Declare(name, Filled({1}, 10), Sgd{1}));
  }

  // On place p, p + 1.
  static Op Backward(const std::string& name) {
    return Compute("backward", {}, {GradientOf(name)},
                   [](OpContext& c) { return c.place_index() + 1; });
  }

  Server server_ = Must(Server::Start({.trainers = 1}));
  Client client_ = Must(Client::Connect({.servers = {server_.address()}, .rank = 0}));
};

TEST_F(Exchanges, SendsAndReceivesRunInProgramOrder) {
  ParallelExecutor executor =
      OnHost({Backward("a"), ExchangeOp(client_, {.push = {"a"}, .end_step = false}), Backward("b"),
              ExchangeOp(client_, {.push = {"b"}}), ExchangeOp(client_, {.pull = {"a", "b"}})},
             2);
  EXPECT_THAT(RunAndFetch(executor, "a"), testing::ElementsAre(7, 7));
  EXPECT_THAT(RunAndFetch(executor, "b"), testing::ElementsAre(4, 4));
}

TEST_F(Exchanges, ARefusalReachesTheCallerAndTheNextRunWorks) {
  ParallelExecutor executor = OnHost({ExchangeOp(client_, {.push = {"a"}, .pull = {"a"}})});
  EXPECT_ERROR(executor.Run({Feed{{{"a@GRAD", Filled({2}, 1)}}}}), kInvalidArgument,
               "op \"send and receive\"", "\"a\"");
  EXPECT_THAT(RunAndFetch(executor, "a", {Feed{{{"a@GRAD", Filled({1}, 1)}}}}),
              testing::ElementsAre(9));
}

TEST_F(Exchanges, APushCarriesThePosition) {
  ParallelExecutor executor = OnHost(
      {Backward("a"), ExchangeOp(client_, {.push = {"a"}, .position = [] { return "row 7"; }})});
  ASSERT_OK(executor.Run());
  Client successor = Must(Client::Connect({.servers = {server_.address()}, .rank = 0}));
  EXPECT_EQ(Must(successor.Resume()).position, "row 7");
}

TEST_F(Exchanges, ACancelledCallEndsTheRun) {
  ParallelExecutor executor = OnHost({ExchangeOp(
      client_, {.pull = {"undeclared"}, .on_start = [](const Pending& call) { call.Cancel(); }})});
  EXPECT_ERROR(executor.Run(), kCancelled, "receive");
}

}  // namespace
}  // namespace sluice::test
