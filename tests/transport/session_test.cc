// A real client against a real server's sessions and engine, through faults and time.
#include <thread>

#include "tests/transport/memory_cluster.h"

namespace sluice::test {
namespace {

using absl::Milliseconds;
using absl::Seconds;

using Calls = MemoryCluster;

TEST_F(Calls, OfManyThreadsAndSizesArriveWholeOverEitherChannel) {
  MemoryServer& first = StartServer();
  MemoryServer& second = StartServer();
  for (const bool shared_memory : {false, true}) {
    Client& client = Connect({&RouteTo(first), &RouteTo(second)}, {.connections = 2,
                                                                   .chunk_bytes = kKiB,
                                                                   .split_bytes = 8 * kKiB,
                                                                   .shared_memory = shared_memory});
    std::array<std::jthread, 3> threads;
    for (size_t t = 0; t < threads.size(); ++t) {
      threads[t] = std::jthread([&client, t] {
        for (int64_t floats = 1; floats < 20000; floats = floats * 3 + 1) {
          const LoDTensor tensor = Pattern(DType::kFloat32, {floats}, t);
          ASSERT_OK(client.Put({{Cat("v", t), tensor}}).Wait());
          EXPECT_TRUE(Same(Must(Read(client, Cat("v", t))), tensor));
        }
      });
    }
  }
}

using Cuts = MemoryCluster;

TEST_F(Cuts, APushWhoseReplyIsLostIsSentAgainAndAppliesOnce) {
  MemoryServer& server = StartServer({.trainers = 1, .mode = Mode::kAsync});
  MemoryRoute& route = RouteTo(server);
  Client& trainer = Connect({&route}, {.rank = 0});
  Client& witness = Connect({&RouteTo(server)});
  ASSERT_OK(trainer.Declare("w", Ramp({2}), Sgd{.lr = 1}));
  const int requests = route.requests();
  route.Stall(kToClient, true);
  const Scope scope;
  const Pending push = trainer.PushPull({{"w", Filled({2}, 1)}}, scope);
  ASSERT_OK(Read(witness, "w", {.min_version = 2}));
  EXPECT_FALSE(HasFinished(push));
  route.Cut();
  route.Stall(kToClient, false);
  ASSERT_OK(push.Wait());
  EXPECT_EQ(route.requests(), requests + 2);
  EXPECT_TRUE(Same(Must(scope.Find("w")), Ramp({2}, -1)));
  EXPECT_TRUE(Same(Must(Read(witness, "w")), Ramp({2}, -1)));
}

TEST_F(Cuts, InTheMiddleOfTransfersLoseAndRepeatNothing) {
  for (const bool shared_memory : {false, true}) {
    MemoryRoute& route = RouteTo(StartServer({.trainers = 1}));
    Client& client =
        Connect({&route},
                {.rank = 0, .connections = 2, .chunk_bytes = 256, .shared_memory = shared_memory});
    ASSERT_OK(client.Declare("w", Ramp({500}), Sgd{.lr = 1}));
    route.CutEvery(53);  // A step has 29 chunks.
    const Scope scope;
    for (int step = 1; step <= 40; ++step) {
      const Pending put = client.Put({{"count", Ramp({300})}});
      const Pending early = client.Push({{"w", Filled({500}, 1)}}, {.end_step = false});
      ASSERT_OK(client.PushPull({{"w", Filled({500}, 1)}}, scope, {.in_place = true}).Wait());
      ASSERT_TRUE(Same(Must(scope.Find("w")), Ramp({500}, -2 * step)));
      ASSERT_OK(put.Wait());
      ASSERT_EQ(put.version("count"), step);
    }
    EXPECT_GT(route.hello().epoch(), 20);
  }
}

TEST_F(Cuts, AreFollowedByDialsAtGrowingIntervalsUntilTheServerIsBack) {
  MemoryServer& server = StartServer();
  MemoryRoute& route = RouteTo(server);
  Client& client = Connect({&route});
  route.StopListening();
  Settle();
  EXPECT_EQ(route.dials(), 2);
  const Pending put = client.Put({{"w", Ramp({2})}});
  for (const int delay : {10, 20, 40, 80, 160, 320, 500, 500}) {
    const int dials = route.dials();
    Advance(Milliseconds(delay - 1));
    EXPECT_EQ(route.dials(), dials) << delay;
    Advance(Milliseconds(1));
    EXPECT_EQ(route.dials(), dials + 1) << delay;
  }
  EXPECT_FALSE(HasFinished(put));
  server.Serve(route);
  Advance(Milliseconds(500));
  EXPECT_OK(put.Wait());
}

TEST_F(Cuts, ARestartFailsTheWritesInDoubtAndRepeatsTheReads) {
  MemoryServer& old = StartServer();
  MemoryRoute& route = RouteTo(old);
  Client& client = Connect({&route});
  route.Stall(kToClient, true);
  const Scope scope;
  const Pending in_doubt = client.Put({{"a", Ramp({2})}});
  const Pending get = client.Get({"b"}, scope, {.min_version = 1});
  const Pending follow = client.Follow("model", 0, Scope());
  Settle();
  KillServer(old);
  route.Stall(kToClient, false);
  Settle();
  const Pending unsent = client.Put({{"b", Ramp({3})}});
  StartServer().Serve(route);
  Advance(Milliseconds(500));
  EXPECT_ERROR(in_doubt.Wait(), kAborted, "restarted", "may or may not have applied");
  EXPECT_ERROR(follow.Wait(), kAborted, "restarted", "follow once more");
  EXPECT_OK(unsent.Wait());
  ASSERT_OK(get.Wait());
  EXPECT_TRUE(Same(Must(scope.Find("b")), Ramp({3})));
}

TEST_F(Cuts, ATrainerIsTurnedAwayByAServerThatRestartedEmpty) {
  MemoryServer& old = StartServer({.trainers = 1});
  MemoryRoute& route = RouteTo(old);
  Client& trainer = Connect({&route}, {.rank = 0});
  ASSERT_OK(trainer.Declare("w", Ramp({2}), Sgd{}));
  KillServer(old);
  StartServer({.trainers = 1}).Serve(route);
  Advance(Milliseconds(500));
  EXPECT_ERROR(trainer.Push({{"w", Ramp({2})}}).Wait(), kDataLoss, "restarted empty");
  const int dials = route.dials();
  Advance(Seconds(1));
  EXPECT_EQ(route.dials(), dials);
}

using Cancelling = MemoryCluster;

TEST_F(Cancelling, APutNeverAppliesWhatItsOwnerWroteAfterwards) {
  MemoryRoute& route = RouteTo(StartServer());
  Client& client = Connect({&route}, {.chunk_bytes = kMiB, .shared_memory = false});
  const LoDTensor tensor = Filled({kMiB / sizeof(float)}, 1);
  // The head gets through, and the only chunk stays in the lane, which still refers to the tensor.
  route.StallChunks(true);
  const Pending put = client.Put({{"w", tensor}});
  Settle();
  put.Cancel();
  EXPECT_ERROR(put.Wait(), kCancelled, "put");
  tensor.span<float>()[0] = 2;
  route.StallChunks(false);
  Settle();
  EXPECT_EQ(route.chunks(), 1);
  EXPECT_THAT(Must(client.List()), ::testing::IsEmpty());
}

TEST_F(Cancelling, AGetLeavesItsDestinationAloneAfterwards) {
  MemoryRoute& route = RouteTo(StartServer());
  Client& client = Connect({&route}, {.chunk_bytes = 256, .shared_memory = false});
  ASSERT_OK(client.Put({{"w", Ramp({1000})}}).Wait());
  const Scope scope;
  const LoDTensor destination = Filled({1000}, -1);
  scope.Set("w", destination);
  Settle();
  const uint64_t chunks = route.chunks();
  route.StallChunks(true);
  const Pending get = client.Get({"w"}, scope, {.in_place = true});
  Settle();
  get.Cancel();
  EXPECT_ERROR(get.Wait(), kCancelled, "get");
  route.StallChunks(false);
  EXPECT_TRUE(Same(Must(Read(client, "w")), Ramp({1000})));
  EXPECT_GT(route.chunks(), chunks + 16);
  EXPECT_TRUE(Same(destination, Filled({1000}, -1)));
}

TEST_F(Cancelling, AWaitingCallFreesItOnTheServer) {
  MemoryServer& server = StartServer();
  Client& client = Connect({&RouteTo(server)});
  const Pending get = client.Get({"never"}, Scope(), {.min_version = 1});
  ASSERT_TRUE(SpinUntil([&] { return server.engine().Status().waiting_requests() == 1; }));
  get.Cancel();
  EXPECT_ERROR(get.Wait(), kCancelled, "get");
  EXPECT_TRUE(SpinUntil([&] {
    const v1::ServerStatus status = server.engine().Status();
    return status.waiting_requests() == 0 && status.remembered_calls() == 0;
  }));
}

TEST_F(Cancelling, AtAnyMomentEndsTheCallOnceAndFreesItsTensor) {
  MemoryRoute& route = RouteTo(StartServer());
  Client& client = Connect({&route}, {.connections = 2, .chunk_bytes = 256});
  ASSERT_OK(client.Put({{"w", Ramp({1000})}}).Wait());
  const Scope scope;
  const LoDTensor destination = Filled({1000}, 0);
  scope.Set("w", destination);
  constexpr int kCalls = 60;
  std::atomic<int> ends = 0;
  for (int i = 0; i < kCalls; ++i) {
    const uint64_t chunks = route.chunks() + i % 17;
    const Pending get = client.Get({"w"}, scope, {.in_place = true});
    get.Then([&](const absl::Status&) { ++ends; });
    ASSERT_TRUE(SpinUntil([&] { return route.chunks() >= chunks; }));
    get.Cancel();
    if (const absl::Status status = get.Wait(); status.ok()) {
      EXPECT_TRUE(Same(destination, Ramp({1000})));
    } else {
      EXPECT_ERROR(status, kCancelled, "get");
    }
    std::ranges::fill(destination.span<float>(), -1);
    Settle();
    ASSERT_TRUE(Same(destination, Filled({1000}, -1)));
  }
  EXPECT_EQ(ends, kCalls);
}

TEST_F(Cancelling, ByClosingTheClientEndsItsCallsAndTellsTheServer) {
  MemoryServer& server = StartServer();
  std::optional<Client> client = Must(TryConnect({&RouteTo(server)}, {}));
  const Pending get = client->Get({"never"}, Scope(), {.min_version = 1});
  EXPECT_EQ(server.engine().Status().clients(), 1);
  client.reset();
  EXPECT_ERROR(get.Wait(), kCancelled, "closed");
  Settle();
  EXPECT_EQ(server.engine().Status().clients(), 0);
}

using Deadlines = MemoryCluster;

TEST_F(Deadlines, AreReportedByTheServerWhichKnowsWhatWasMissing) {
  MemoryServer& server = StartServer();
  Client& client = Connect({&RouteTo(server)});
  const Pending get = client.Get({"never"}, Scope(), {.timeout = Seconds(2), .min_version = 1});
  ASSERT_TRUE(SpinUntil([&] { return server.engine().Status().waiting_requests() == 1; }));
  Advance(Milliseconds(1999));
  EXPECT_FALSE(HasFinished(get));
  Advance(Milliseconds(1));
  EXPECT_ERROR(get.Wait(), kDeadlineExceeded, "\"never\"");
}

TEST_F(Deadlines, AreReportedByTheClientASecondLaterIfTheServerIsSilent) {
  MemoryRoute& route = RouteTo(StartServer());
  Client& client = Connect({&route});
  route.Stall(kToClient, true);
  const Pending put = client.Put({{"w", Ramp({2})}}, {.timeout = Seconds(2)});
  Advance(Milliseconds(2999));
  EXPECT_FALSE(HasFinished(put));
  Advance(Milliseconds(1));
  EXPECT_ERROR(put.Wait(), kDeadlineExceeded, "put did not finish in 2 s", route.address());
}

TEST_F(Deadlines, EndTheWaitForAServerThatIsNotThere) {
  MemoryRoute& route = network_.AddRoute();
  auto connecting = std::async(
      std::launch::async, [&] { return TryConnect({&route}, {.timeout = Seconds(30)}).status(); });
  ASSERT_TRUE(SpinUntil([&] { return route.dials() == 2; }));
  clock_.Advance(Seconds(30));
  EXPECT_ERROR(connecting.get(), kUnavailable, "cannot reach server " + route.address(),
               "nothing listens");
}

using Heartbeats = MemoryCluster;

TEST_F(Heartbeats, KeepAnIdleLinkOpenAndLetTheServerForgetAnsweredCalls) {
  MemoryServer& server = StartServer({.heartbeat_timeout = Seconds(2)});
  MemoryRoute& route = RouteTo(server);
  Client& client = Connect({&route});
  Settle();
  ASSERT_OK(client.Put({{"w", Ramp({2})}}).Wait());
  EXPECT_EQ(server.engine().Status().remembered_calls(), 1);
  Advance(Seconds(7));
  EXPECT_EQ(server.engine().Status().remembered_calls(), 0);
  EXPECT_EQ(server.engine().Status().clients(), 1);
  EXPECT_EQ(route.dials(), 1);
}

TEST_F(Heartbeats, AreNotMissedAfterBothProcessesWereStopped) {
  MemoryRoute& route = RouteTo(StartServer({.heartbeat_timeout = Seconds(2)}));
  Client& client = Connect({&route});
  Advance(Seconds(1));
  clock_.Advance(Seconds(60));
  Advance(Seconds(1));
  EXPECT_OK(client.List());
  EXPECT_EQ(route.dials(), 1);
}

TEST_F(Heartbeats, ThatStopInEitherDirectionEndTheLinkAndTheCallGoesOnTheNext) {
  for (const Direction direction : {kToServer, kToClient}) {
    MemoryRoute& route = RouteTo(StartServer({.heartbeat_timeout = Seconds(2)}));
    Client& client = Connect({&route});
    Settle();
    route.Stall(direction, true);
    const Pending put = client.Put({{"w", Ramp({2})}});
    Advance(Seconds(2));
    EXPECT_EQ(route.dials(), 1);
    Advance(Milliseconds(500));
    EXPECT_EQ(route.dials(), 2);
    route.Stall(direction, false);
    ASSERT_OK(put.Wait());
    EXPECT_EQ(put.version("w"), 1);
  }
}

TEST_F(Heartbeats, ThatStayAwayForTheClientsTimeoutFailEvenAPatientCall) {
  MemoryRoute& route = RouteTo(StartServer());
  Client& client = Connect({&route}, {.timeout = Seconds(4)});
  Settle();
  route.Stall(kToClient, true);
  const Pending put = client.Put({{"w", Ramp({2})}}, {.timeout = absl::Hours(1)});
  Advance(Seconds(4));
  EXPECT_FALSE(HasFinished(put));
  Advance(Seconds(1));
  EXPECT_ERROR(put.Wait(), kUnavailable, "lost server " + route.address(), "last heard");
}

TEST_F(Heartbeats, ThatATrainerStopsSendingGetItNamedToTheOthers) {
  MemoryServer& server = StartServer({.trainers = 2, .heartbeat_timeout = Seconds(2)});
  Client& alive = Connect({&RouteTo(server)}, {.rank = 0});
  MemoryRoute& route = RouteTo(server);
  Connect({&route}, {.rank = 1});
  Settle();
  route.Stall(kToServer, true);
  const Pending push = alive.Push({});
  Advance(Milliseconds(1900));
  EXPECT_FALSE(HasFinished(push));
  Advance(Seconds(1));
  EXPECT_ERROR(push.Wait(), kUnavailable, "trainer 1", "silent");
}

}  // namespace
}  // namespace sluice::test
