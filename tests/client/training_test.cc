#include <cmath>
#include <random>
#include <thread>

#include "client/status.h"
#include "tests/support/cluster.h"

namespace sluice::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::FloatEq;
using ::testing::FloatNear;
using ::testing::Pointwise;

constexpr Sgd kPlainStep = {.lr = 1};

LoDTensor Ids(std::vector<int64_t> ids) { return LoDTensor::FromVector(std::move(ids)); }

SelectedRows RowsOf(std::vector<int64_t> rows, int64_t width, float start) {
  const auto count = static_cast<int64_t>(rows.size());
  return Must(SelectedRows::Create(std::move(rows), 0, Ramp({count, width}, start)));
}

std::vector<Client> JoinAll(const Cluster& cluster, int trainers, const LoDTensor& initial) {
  std::vector<Client> clients;
  for (int rank = 0; rank < trainers; ++rank) {
    clients.push_back(cluster.Connect({.rank = rank, .split_bytes = 16}));
    EXPECT_OK(clients.back().Declare("w", initial, kPlainStep));
  }
  return clients;
}

// One trainer of a job whose gradients depend on what it read, so that a stale read shows.
void TrainWithDelays(const Cluster& cluster, int rank, int steps, uint32_t delay_seed) {
  std::mt19937 random(delay_seed + rank);
  auto dawdle = [&] { absl::SleepFor(absl::Microseconds(delay_seed == 0 ? 0 : random() % 3000)); };
  dawdle();
  Client client = cluster.Connect({.rank = rank, .chunk_bytes = 256, .split_bytes = 64});
  ASSERT_OK(client.Declare("dense", Ramp({50, 3}, rank), Adam{.lr = 0.1}));
  ASSERT_OK(client.Declare("rows", Ramp({40, 4}), Adagrad{.lr = 0.1}));
  ASSERT_OK(client.DeclareTable("table", {.width = 4, .optimizer = Adam{}, .seed = 3}));
  const Scope scope;
  for (int step = 0; step < steps; ++step) {
    const std::vector<int64_t> ids = {step, rank, 39, step};
    ASSERT_OK(client.Pull({{"dense"}, {{"rows", Ids(ids), "r"}, {"table", Ids(ids), "t"}}}, scope)
                  .Wait());
    auto gradient = [&](const char* name) {
      LoDTensor read = Must(scope.Get<LoDTensor>(name));
      for (float& value : read.span<float>()) value = std::sin(value * (rank + 1));
      return read;
    };
    dawdle();
    const Pending early = client.Push({{"dense", gradient("dense")}}, {.end_step = false});
    dawdle();
    ASSERT_OK(client
                  .Push({{"rows", Must(SelectedRows::Create(ids, 40, gradient("r")))},
                         {"table", Must(SelectedRows::Create(ids, 0, gradient("t")))}},
                        {.samples = rank + 1})
                  .Wait());
    ASSERT_OK(early.Wait());
  }
  ASSERT_OK(client.Finish());
}

Scope TrainUnevenJob(int servers, uint32_t delay_seed) {
  Cluster cluster(servers, {.trainers = 3});
  {
    const std::jthread last([&] { TrainWithDelays(cluster, 2, 0, delay_seed); });
    const std::jthread middle([&] { TrainWithDelays(cluster, 1, 7, delay_seed); });
    TrainWithDelays(cluster, 0, 10, delay_seed);
  }
  Scope weights;
  Client reader = cluster.Connect();
  EXPECT_OK(reader.WaitForTrainers());
  const Pending get = reader.Get({"dense", "rows", "table"}, weights);
  EXPECT_OK(get.Wait());
  EXPECT_EQ(get.version("dense"), 11);
  EXPECT_TRUE(cluster.server(0).WaitForJob(absl::Seconds(60)));
  return weights;
}

TEST(SyncTraining, DelaysAndTheNumberOfServersChangeNoBit) {
  const Scope reference = TrainUnevenJob(1, 0);
  for (int servers = 1; servers <= 3; ++servers) {
    const Scope weights = TrainUnevenJob(servers, servers * 100);
    for (const char* name : {"dense", "rows", "table"}) {
      EXPECT_TRUE(Same(Must(weights.Find(name)), Must(reference.Find(name)))) << name << servers;
    }
  }
}

TEST(SyncTraining, GradientsAreWeightedBySamplesAndAFinishedTrainersAreNotReused) {
  const Cluster cluster(2, {.trainers = 2});
  std::vector<Client> clients = JoinAll(cluster, 2, Filled({8}, 0));
  const Scope scope;
  const Pending first = clients[0].PushPull({{"w", Filled({8}, 4)}}, scope, {.samples = 3});
  ASSERT_OK(clients[1].Push({{"w", Filled({8}, 8)}}, {.samples = 1}).Wait());
  ASSERT_OK(first.Wait());
  EXPECT_THAT(ToFloats(Must(scope.Get<LoDTensor>("w"))), Each(-5));
  const Pending second = clients[0].PushPull({{"w", Filled({8}, 1)}}, scope);
  ASSERT_OK(clients[1].Finish());
  ASSERT_OK(second.Wait());
  EXPECT_THAT(ToFloats(Must(scope.Get<LoDTensor>("w"))), Each(-6));
}

TEST(SyncTraining, APullWaitsForTheDeclaration) {
  const Cluster cluster(2, {.trainers = 1});
  Client reader = cluster.Connect();
  const Scope scope;
  const Pending pull = reader.Pull({{"w"}}, scope);
  const std::vector<Client> clients = JoinAll(cluster, 1, Ramp({8}));
  ASSERT_OK(pull.Wait());
  EXPECT_TRUE(Same(Must(scope.Find("w")), Ramp({8})));
}

TEST(SyncTraining, AServerWithNoRowsStillCompletesTheStep) {
  const Cluster cluster(3, {.trainers = 1});
  std::vector<Client> clients = JoinAll(cluster, 1, Filled({6, 1}, 0));
  ASSERT_OK(clients[0].Push({{"w", RowsOf({5, 5}, 1, 1)}}).Wait());
  EXPECT_THAT(GetFloats(clients[0], "w"), ElementsAre(0, 0, 0, 0, 0, -3));
  for (const auto& status : Must(FetchStatus(clients[0]))) EXPECT_EQ(status.step(), 1);
}

TEST(SyncTraining, ABadPushIsRefusedByNameAndTheStepStaysOpen) {
  for (const int servers : {1, 2}) {
    const Cluster cluster(servers, {.trainers = 1});
    std::vector<Client> clients = JoinAll(cluster, 1, Filled({1000, 1}, 0));
    Client& client = clients[0];
    ASSERT_OK(client.Declare("b", Filled({1}, 0), kPlainStep));
    const LoDTensor poisoned = Filled({1000, 1}, 1);
    poisoned.span<float>()[999] = NAN;
    EXPECT_ERROR(client.Push({{"b", Filled({1}, 1)}, {"w", poisoned}}).Wait(), kInvalidArgument,
                 "push \"w\"", "NaN");
    EXPECT_ERROR(client.Push({{"w", RowsOf({1000}, 1, 1)}}).Wait(), kOutOfRange,
                 "push \"w\": row 1000 is outside height 1000");
    EXPECT_ERROR(client.Push({{"w", Ramp({3})}}).Wait(), kInvalidArgument, "[3]", "[1000, 1]");
    EXPECT_ERROR(client.Push({{"x", Ramp({3})}}).Wait(), kNotFound, "\"x\"", "declare");
    EXPECT_ERROR(client.Pull({.rows = {{"w", Ids({-1}), "out"}}}, Scope()).Wait(), kOutOfRange,
                 "-1");
    EXPECT_ERROR(client.Put({{"b", Ramp({1})}}).Wait(), kFailedPrecondition, "parameter");
    EXPECT_ERROR(client.Declare("b", Filled({1}, 0), Adam{}), kAlreadyExists, "sgd", "adam");
    ASSERT_OK(client.Push({{"w", Filled({1000, 1}, 2)}}).Wait());
    EXPECT_THAT(GetFloats(client, "w"), Each(-2));
    EXPECT_THAT(GetFloats(client, "b"), Each(0));
  }
}

TEST(SyncTraining, ASlowTrainerIsAwaitedAndNamed) {
  const Cluster cluster(1, {.trainers = 2, .heartbeat_timeout = absl::Seconds(1)});
  std::vector<Client> clients = JoinAll(cluster, 2, Filled({2}, 0));
  const Pending push = clients[0].Push({{"w", Filled({2}, 2)}});
  EXPECT_FALSE(push.WaitFor(absl::Seconds(2)));
  const v1::ServerStatus status = Must(FetchStatus(clients[0]))[0];
  EXPECT_FALSE(status.trainers(0).holding_up());
  EXPECT_TRUE(status.trainers(1).holding_up());
  ASSERT_OK(clients[1].Push({{"w", Filled({2}, 4)}}).Wait());
  EXPECT_OK(push.Wait());
}

TEST(SyncTraining, TheStepTimeoutNamesWhoIsMissing) {
  Cluster cluster(1, {.trainers = 3, .step_timeout = absl::Milliseconds(300)});
  std::vector<Client> clients = JoinAll(cluster, 2, Filled({2}, 0));
  EXPECT_ERROR(clients[0].Push({}).Wait(), kDeadlineExceeded, "step 1", "trainer 1 (last heard",
               "trainer 2 (never connected)", "--step-timeout");
  clients.clear();
  EXPECT_ERROR(cluster.server(0).Stop(), kDeadlineExceeded, "step 1");
}

TEST(SyncTraining, WrongRanksAndServerOrdersAreRefused) {
  const Cluster cluster(2, {.trainers = 1});
  EXPECT_ERROR(Client::Connect({.servers = cluster.addresses(), .rank = 1}), kInvalidArgument,
               "rank 1", "--trainers");
  std::vector<Client> clients = JoinAll(cluster, 1, Ramp({8}));
  Client reversed =
      Must(Client::Connect({.servers = {cluster.addresses()[1], cluster.addresses()[0]}}));
  EXPECT_ERROR(reversed.DeclareTable("t", {.width = 1}), kFailedPrecondition, "same order");
  const Client newer = cluster.Connect({.rank = 0});
  EXPECT_ERROR(clients[0].Push({}).Wait(), kPermissionDenied, "trainer 0", "shut out");
}

TEST(SyncTraining, RankZeroLeavingBeforeItDeclaresIsNamed) {
  const Cluster cluster(1, {.trainers = 2, .heartbeat_timeout = absl::Seconds(1)});
  cluster.Connect({.rank = 0});
  EXPECT_ERROR(cluster.Connect({.rank = 1}).Declare("w", Ramp({2}), kPlainStep), kUnavailable,
               "trainer 0");
}

TEST(Training, AnErrorAfterThePushSaysThatItWasTaken) {
  const Cluster cluster(1, {.trainers = 2, .mode = Mode::kSsp, .staleness = 0});
  std::vector<Client> clients = JoinAll(cluster, 2, Filled({2}, 0));
  EXPECT_ERROR(
      clients[0].Push({{"w", Filled({2}, 1)}}, {.timeout = absl::Milliseconds(500)}).Wait(),
      kDeadlineExceeded, "trainer 1", "were taken");
  EXPECT_THAT(GetFloats(clients[1], "w"), Each(-1));
}

TEST(Training, HalfPrecisionTravelsOverFullWeightsAndTheRateCanChange) {
  for (const DType wire : {DType::kFloat16, DType::kBFloat16}) {
    const Cluster cluster(2, {.trainers = 1});
    Client client = cluster.Connect({.rank = 0, .split_bytes = 16, .wire_dtype = wire});
    ASSERT_OK(client.Declare("w", Filled({8, 2}, 1), kPlainStep));
    ASSERT_OK(client.SetLearningRate(1.0 / 65536, {"w"}));
    const Scope scope;
    ASSERT_OK(
        client.PushPull({{"w", Filled({8, 2}, 1)}}, {{"w"}, {{"w", Ids({7, 0, 7}), "rows"}}}, scope)
            .Wait());
    EXPECT_TRUE(Same(Must(scope.Find("w")), Filled({8, 2}, 1)));
    EXPECT_TRUE(Same(Must(scope.Find("rows")), Filled({3, 2}, 1)));
    EXPECT_THAT(GetFloats(client, "w"), Each(FloatEq(1 - 1.0F / 65536)));
  }
}

TEST(Training, OneCallServesManyTablesAndReadOnlyCreatesNoRows) {
  const Cluster cluster(2, {.trainers = 1});
  Client client = cluster.Connect({.rank = 0});
  ASSERT_OK(client.DeclareTable("a", {.width = 2, .seed = 1}));
  ASSERT_OK(client.DeclareTable("b", {.width = 3, .seed = 2}));
  LoDTensor ids = Ids({INT64_MIN, 5, INT64_MAX, 5});
  ASSERT_OK(ids.SetLoD({{0, 1, 4}}));
  const Scope scope;
  ASSERT_OK(client.Pull({.rows = {{"a", ids, "peek"}}}, scope, {.read_only = true}).Wait());
  EXPECT_EQ(Must(client.List())[0].dims, (Dims{0, 2}));
  ASSERT_OK(client.Pull({.rows = {{"a", ids, "x"}, {"b", ids, "y"}}}, scope).Wait());
  EXPECT_EQ(Must(client.List())[1].dims, (Dims{3, 3}));
  const LoDTensor x = Must(scope.Get<LoDTensor>("x"));
  EXPECT_TRUE(Same(Must(scope.Find("peek")), x));
  EXPECT_EQ(x.lod(), ids.lod());
  EXPECT_EQ(x.span<float>()[2], x.span<float>()[6]);
  EXPECT_NE(x.span<float>()[2], x.span<float>()[4]);
}

TEST(StaleTraining, ALeaderNeverPassesTheBoundOfAStalledTrainer) {
  const Cluster cluster(2, {.trainers = 2, .mode = Mode::kSsp, .staleness = 3});
  std::vector<Client> clients = JoinAll(cluster, 2, Filled({8}, 0));
  std::vector<Pending> pushes;
  pushes.reserve(10);
  for (int step = 0; step < 10; ++step) pushes.push_back(clients[0].Push({{"w", Filled({8}, 1)}}));
  for (int slow_steps = 0; slow_steps < 3; ++slow_steps) {
    // The push that ends step 4 applies, and its trainer may not begin step 5.
    ASSERT_OK(pushes[slow_steps + 2].Wait());
    ASSERT_TRUE(Eventually([&] {
      const auto statuses = Must(FetchStatus(clients[1]));
      return statuses[0].trainers(1).holding_up() && statuses[1].trainers(1).holding_up();
    }));
    EXPECT_FALSE(pushes[slow_steps + 3].WaitFor(absl::ZeroDuration()));
    EXPECT_THAT(GetFloats(clients[1], "w"), Each(-(slow_steps + 4)));
    ASSERT_OK(clients[1].Push({}).Wait());
  }
  clients.pop_back();  // It leaves, and holds nobody back.
  EXPECT_OK(pushes.back().Wait());
}

TEST(StaleTraining, AsyncGoesOnPastAStalledTrainerAndTakesNewOnes) {
  Cluster cluster(2, {.trainers = 2, .mode = Mode::kAsync});
  std::vector<Client> clients = JoinAll(cluster, 2, Filled({8}, 0));
  for (int step = 0; step < 50; ++step) ASSERT_OK(clients[0].Push({{"w", Filled({8}, 1)}}).Wait());
  clients.push_back(cluster.Connect({.rank = 7}));
  ASSERT_OK(clients[2].Push({{"w", Filled({8}, 1)}}).Wait());
  EXPECT_THAT(GetFloats(clients[1], "w"), Each(-51));
  ASSERT_OK(clients[0].Finish());
  EXPECT_ERROR(clients[0].WaitForTrainers(absl::Milliseconds(10)), kDeadlineExceeded, "trainer 1",
               "trainer 7");
  clients.clear();
  EXPECT_TRUE(cluster.server(1).WaitForJob(absl::Seconds(60)));
}

TEST(GpuTraining, GradientsAndResultsStayOnTheGpu) {
  SKIP_WITHOUT_GPU();
  auto on_gpu = [](const LoDTensor& tensor) { return Must(tensor.CopyTo(Place::Cuda())); };
  for (const int servers : {1, 2}) {
    const Cluster cluster(servers, {.trainers = 1});
    std::vector<Client> clients = JoinAll(cluster, 1, on_gpu(Filled({100000, 2}, 0)));
    const Scope scope;
    for (int step = 0; step < 2; ++step) {
      const auto sparse = Must(SelectedRows::Create({3, 3}, 0, on_gpu(Filled({2, 2}, 1))));
      ASSERT_OK(clients[0]
                    .PushPull({{"w", on_gpu(Filled({100000, 2}, 1))}, {"w", sparse}},
                              {{"w"}, {{"w", on_gpu(Ids({3, 99999, 3})), "rows"}}}, scope,
                              {.place = Place::Cuda(), .in_place = true})
                    .Wait());
    }
    const LoDTensor rows = Must(scope.Get<LoDTensor>("rows"));
    EXPECT_EQ(rows.place(), Place::Cuda());
    EXPECT_THAT(ToFloats(rows), ElementsAre(-6, -6, -2, -2, -6, -6));
    EXPECT_THAT(ToFloats(Must(scope.Get<LoDTensor>("w"))),
                Pointwise(FloatNear(0), GetFloats(clients[0], "w")));
  }
}

}  // namespace
}  // namespace sluice::test
