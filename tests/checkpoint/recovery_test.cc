#include <cmath>
#include <future>
#include <random>
#include <thread>

#include "client/call/client_state.h"
#include "cluster/shard_map.h"
#include "server/checkpoint/export.h"
#include "tests/checkpoint/site.h"
#include "tests/support/relay.h"

namespace sluice::test {
namespace {

using ::testing::Contains;
using ::testing::Each;

constexpr int kTrainers = 2;

// A step whose gradients depend on what it read, on a table that counts sightings and evicts.
absl::Status TakeStep(Client& client, int rank, int step) {
  std::mt19937 random(step * kTrainers + rank);
  std::vector<int64_t> ids(12);
  for (int64_t& id : ids) id = static_cast<int64_t>(random() % 60);
  if (step == 3 && rank == 0) RETURN_IF_ERROR(client.SetLearningRate(0.03));
  const Scope scope;
  RETURN_IF_ERROR(
      client.Pull({{"dense"}, {{"table", LoDTensor::FromVector(ids), "rows"}}}, scope).Wait());
  auto gradient = [&](const char* name) {
    LoDTensor read = Must(scope.Get<LoDTensor>(name));
    for (float& value : read.span<float>()) value = std::sin(value * (rank + 1) + step);
    return read;
  };
  return client
      .Push({{"dense", gradient("dense")},
             {"table", Must(SelectedRows::Create(ids, 0, gradient("rows")))}},
            {.samples = rank + 1, .position = Cat("after ", step)})
      .Wait();
}

absl::Status TrainFromWhereItStands(Client& client, int rank, int steps,
                                    const std::function<void(int)>& after_step) {
  ASSIGN_OR_RETURN(const Progress progress, client.Resume());
  EXPECT_EQ(progress.position, progress.steps == 0 ? "" : Cat("after ", progress.steps));
  RETURN_IF_ERROR(client.Declare("dense", Ramp({11, 3}), Adam{.lr = 0.1}));
  RETURN_IF_ERROR(client.DeclareTable(
      "table", {.width = 2, .optimizer = Adam{}, .admit_after = 3, .evict_after_idle_steps = 6}));
  for (int step = static_cast<int>(progress.steps) + 1; step <= steps; ++step) {
    RETURN_IF_ERROR(TakeStep(client, rank, step));
    if (after_step && rank == 0) after_step(step);
  }
  RETURN_IF_ERROR(client.Finish());
  return client.WaitForTrainers();
}

// Trainer 1 has `steps`, and trainer 0 has `extra` more. Returns how often they connected anew.
int RunJob(const Site& site, int steps, int extra = 0,
           const std::function<void(int)>& after_step = nullptr) {
  std::atomic<int> returns = -kTrainers;
  auto train = [&](int rank) {
    absl::Status status;
    do {
      ++returns;
      Client client = site.Connect({.rank = rank});
      status = TrainFromWhereItStands(client, rank, steps + (rank == 0 ? extra : 0), after_step);
    } while (absl::IsAborted(status));
    EXPECT_OK(status);
  };
  std::thread other(train, 1);
  train(0);
  other.join();
  return returns;
}

void ExpectWeightsOfAnUndisturbedJob(const Site& site, int steps, int extra = 0) {
  const TempDir folder;
  const Site reference(folder, 1, {.trainers = kTrainers});
  RunJob(reference, steps, extra);
  Client actual = site.Connect();
  Client expected = reference.Connect();
  for (const char* name : {"dense", "table"}) {
    EXPECT_TRUE(Same(Must(GetOne(actual, name)), Must(GetOne(expected, name)))) << name;
  }
}

void RemoveStepsAfter(const TempDir& folder, int last) {
  for (const std::string& name : PartsIn(folder.path())) {
    if (std::stoi(name.substr(name.find("step") + 4)) > last)
      std::filesystem::remove(folder / name);
  }
}

TEST(SyncRecovery, AJobGoesOnWithTheSameBitsOnAnyNumberOfServers) {
  const TempDir folder;
  int steps = 0;
  for (const int servers : {1, 3, 2, 2}) {
    const Site site(folder, servers, {.trainers = kTrainers});
    EXPECT_EQ(RunJob(site, steps += 5), 0);
    ExpectWeightsOfAnUndisturbedJob(site, steps);
  }
  EXPECT_EQ(Must(ReadCheckpointValues(folder.path())).step, steps);
}

TEST(SyncRecovery, ATrainerThatHadFinishedStaysFinished) {
  const TempDir folder;
  const ServerOptions options = {.trainers = kTrainers, .checkpoint_every = 8};
  RunJob(Site(folder, 2, options), 5, 6);
  RemoveStepsAfter(folder, 8);
  const Site site(folder, 2, options);
  Client alone = site.Connect({.rank = 0});
  EXPECT_EQ(Must(alone.Resume()).steps, 8);
  ASSERT_OK(TrainFromWhereItStands(alone, 0, 11, nullptr));
  ExpectWeightsOfAnUndisturbedJob(site, 5, 6);
}

TEST(SyncRecovery, AfterTheLastCheckpointOneTrainerCanEndTheJobAgain) {
  const TempDir folder;
  RunJob(Site(folder, 2, {.trainers = kTrainers}), 4);
  const Site site(folder, 2, {.trainers = kTrainers});
  Client alone = site.Connect({.rank = 0});
  EXPECT_OK(TrainFromWhereItStands(alone, 0, 4, nullptr));
}

TEST(SyncRecovery, AJobThatHadEndedWaitsForRankZeroToFetchItsResults) {
  const TempDir folder;
  RunJob(Site(folder, 1, {.trainers = kTrainers}), 4);
  Site site(folder, 1, {.trainers = kTrainers, .heartbeat_timeout = absl::Milliseconds(400)});
  for (const int rank : {1, 0}) {
    {
      Client client = site.Connect({.rank = rank});
      ASSERT_OK(TrainFromWhereItStands(client, rank, 4, nullptr));
    }
    EXPECT_EQ(site.server(0).WaitForJob(absl::Seconds(rank == 0 ? 60 : 1)), rank == 0);
  }
}

TEST(SyncRecovery, AfterAServerCrashesTheJobReplaysFromTheLastCheckpoint) {
  for (const auto& [victim, crash_at] : {std::pair(0, 2), std::pair(1, 7)}) {
    const TempDir folder;
    Site site(folder, 2, {.trainers = kTrainers, .checkpoint_every = 5, .server_count = 2});
    std::vector<int> taken;
    RunJob(site, 9, 0, [&, victim = victim, crash_at = crash_at](int step) {
      taken.push_back(step);
      if (taken.size() != crash_at) return;
      Client operator_tool = site.Connect();
      ASSERT_TRUE(Eventually([&] {
        return Must(FetchStatus(operator_tool))[victim].checkpoints().written() == step / 5 &&
               Must(FetchStatus(operator_tool))[1 - victim].checkpoints().written() == step / 5;
      }));
      site.Crash(victim);
      site.Start(victim);
    });
    EXPECT_EQ(taken.at(crash_at), crash_at / 5 * 5 + 1);
    ExpectWeightsOfAnUndisturbedJob(site, 9);
  }
}

TEST(SyncRecovery, StoppingOneServerLosesNoStep) {
  const TempDir folder;
  Site site(folder, 3, {.trainers = kTrainers});
  std::vector<int> taken;
  std::future<void> restart;
  const int returns = RunJob(site, 40, 0, [&](int step) {
    taken.push_back(step);
    if (taken.size() != 4) return;
    restart = std::async(std::launch::async, [&] {
      EXPECT_OK(site.Stop(1, absl::Seconds(60)));
      site.Start(1);
    });
    // Long enough for the stop to begin, however fast the steps are.
    restart.wait_for(std::chrono::milliseconds(100));
  });
  restart.get();
  EXPECT_GT(returns, 0);
  EXPECT_EQ(std::set(taken.begin(), taken.end()).size(), taken.size());
  ExpectWeightsOfAnUndisturbedJob(site, 40);
}

TEST(SyncRecovery, ACheckpointOnRequestHoldsOneStepOfARunningJob) {
  const TempDir folder;
  {
    const Site site(folder, 3, {.trainers = kTrainers, .checkpoint_keep = 100});
    std::vector<Pending> asked;
    Client operator_tool = site.Connect();
    RunJob(site, 30, 0, [&](int step) {
      if (step % 5 == 0 && step < 30) asked.push_back(operator_tool.Checkpoint());
    });
    for (const Pending& checkpoint : asked) EXPECT_OK(checkpoint.Wait());
  }
  EXPECT_EQ(PartsIn(folder.path()).size() % 3, 0);
  RemoveStepsAfter(folder, 29);
  const Site site(folder, 2, {.trainers = kTrainers});
  RunJob(site, 30);
  ExpectWeightsOfAnUndisturbedJob(site, 30);
}

TEST(SyncRecovery, DamageOnOneServerSendsAllToTheCheckpointBefore) {
  const TempDir folder;
  const ServerOptions options = {.trainers = kTrainers, .checkpoint_every = 4, .server_count = 2};
  RunJob(Site(folder, 2, options), 8);
  FlipByte(folder / "run1-step8-server1of2.ckpt", 17);
  const Site site(folder, 2, options);
  EXPECT_EQ(Must(site.Connect({.rank = 0}).Resume()).steps, 4);
  EXPECT_THAT(PartsIn(folder.path()), Contains("run1-step8-server1of2.ckpt.damaged"));
  RunJob(site, 10);
  ExpectWeightsOfAnUndisturbedJob(site, 10);
}

// As a trainer that dies between its two sends.
void EndStepOnFirstServerOnly(Client& client) {
  std::vector<Exchange> exchanges(1);
  exchanges[0].request.mutable_train()->set_end_step(true);
  ASSERT_OK(RunRound(internal::ClientState::Of(client), "push", absl::Seconds(60), exchanges));
}

absl::Status PushOnes(Client& client, int times, const std::string& position = "") {
  RETURN_IF_ERROR(client.Declare("w", Filled({32}, 0), Sgd{.lr = 1}));
  for (int i = 0; i < times; ++i) {
    RETURN_IF_ERROR(client.Push({{"w", Filled({32}, -1)}}, {.position = position}).Wait());
  }
  return absl::OkStatus();
}

TEST(Rejoining, ATrainerGoesOnWhereItWasAndItsEarlierSelfIsShutOut) {
  const Cluster cluster(2, {.trainers = 1});
  Client earlier = cluster.Connect({.rank = 0});
  ASSERT_OK(PushOnes(earlier, 3, "line 3"));
  ASSERT_OK(earlier.Push({{"w", Filled({32}, 100)}}, {.end_step = false}).Wait());
  Client later = cluster.Connect({.rank = 0});
  EXPECT_EQ(Must(later.Resume()).steps, 3);
  EXPECT_EQ(Must(later.Resume()).position, "line 3");
  EXPECT_ERROR(PushOnes(earlier, 1), kPermissionDenied, "shut out");
  ASSERT_OK(PushOnes(later, 1));
  EXPECT_THAT(GetFloats(later, "w"), Each(4));
  EXPECT_ERROR(later.Push({}, {.position = std::string(4097, 'x')}).Wait(), kInvalidArgument,
               "4096");

  EndStepOnFirstServerOnly(later);
  EXPECT_ERROR(Client::Connect({.servers = cluster.addresses(), .rank = 0}), kDataLoss,
               "5 steps from trainer 0", "--checkpoint-dir");
}

TEST(Rejoining, AfterHalfAPushTheJobReturnsToItsCheckpointAndFollowersAreNotMisled) {
  const TempDir folder;
  const Site site(folder, 2, {.trainers = 1});
  Client earlier = site.Connect({.rank = 0});
  ASSERT_OK(earlier.Publish("model", {{"v", Filled({2}, 1)}}).Wait());
  ASSERT_OK(PushOnes(earlier, 2));
  ASSERT_OK(earlier.Checkpoint().Wait());
  ASSERT_OK(PushOnes(earlier, 1));
  ASSERT_OK(earlier.Publish("model", {{"v", Filled({2}, 2)}}).Wait());
  Client follower = site.Connect();
  const Scope followed;
  ASSERT_OK(follower.Follow("model", 0, followed).Wait());
  EndStepOnFirstServerOnly(earlier);

  Client later = site.Connect({.rank = 0});
  EXPECT_EQ(Must(later.Resume()).steps, 2);
  EXPECT_THAT(GetFloats(later, "w"), Each(2));
  EXPECT_ERROR(earlier.Put({{"x", Ramp({2})}}).Wait(), kPermissionDenied, "shut out");
  for (int i = 0; i < 2; ++i) ASSERT_OK(later.Publish("model", {{"v", Filled({2}, 1)}}).Wait());
  ASSERT_OK(follower.Follow("model", 2, followed).Wait());
  EXPECT_TRUE(Same(Must(followed.Find("v")), Filled({2}, 1)));
}

TEST(Rejoining, ATrainerWithStateOfItsOwnReturnsToTheCheckpointThatItAskedFor) {
  const TempDir folder;
  const Site site(folder, 2, {.trainers = 1, .checkpoint_every = 1});
  {
    Client client = site.Connect({.rank = 0, .local_state = true});
    ASSERT_OK(PushOnes(client, 2));
    ASSERT_OK(client.Put({{"own", Filled({32}, 2)}}).Wait());
    const Pending saved = client.Checkpoint();
    ASSERT_OK(PushOnes(client, 3));
    ASSERT_OK(client.Put({{"own", Filled({32}, 5)}}).Wait());
    ASSERT_OK(saved.Wait());
    EXPECT_ERROR(site.Connect().Checkpoint().Wait(), kFailedPrecondition, "only they");
  }
  Client client = site.Connect({.rank = 0, .local_state = true});
  EXPECT_EQ(Must(client.Resume()).steps, 2);
  EXPECT_THAT(GetFloats(client, "own"), Each(2));
  EXPECT_THAT(GetFloats(client, "w"), Each(2));
}

TEST(SyncRecovery, AStepThatIsSavedAgainKeepsItsFirstFiles) {
  const TempDir folder;
  {
    const Site site(folder, 2, {.trainers = 1});
    Client client = site.Connect({.rank = 0, .local_state = true});
    for (const float value : {1, 2}) {
      ASSERT_OK(client.Put({{"split", Filled({32}, value)}}).Wait());
      ASSERT_OK(client.Checkpoint().Wait());
    }
  }
  ASSERT_TRUE(std::filesystem::remove(folder / "run1-step0-again1-server1of2.ckpt"));
  const Site site(folder, 2, {.trainers = 1});
  Client client = site.Connect({.rank = 0});
  EXPECT_THAT(GetFloats(client, "split"), Each(1));
}

TEST(SyncRecovery, SightingsOfAStepThatPushedNothingAreSaved) {
  const TempDir folder;
  for (int step = 1; step <= 2; ++step) {
    const Site site(folder, 1, {.trainers = 1});
    Client client = site.Connect({.rank = 0});
    ASSERT_OK(client.DeclareTable("t", {.width = 1, .admit_after = 2}));
    const RowLookup lookup = {"t", LoDTensor::FromVector<int64_t>({5}), "row"};
    ASSERT_OK(client.Pull({.rows = {lookup}}, Scope()).Wait());
    ASSERT_OK(client.Push({}).Wait());
    EXPECT_EQ(Must(client.List())[0].dims[0], step - 1);
  }
}

TEST(SyncRecovery, AServerThatComesBackWithoutItsFolderIsNoticed) {
  const TempDir folder;
  Site site(folder, 1, {.trainers = 1});
  Client client = site.Connect({.rank = 0});
  ASSERT_OK(PushOnes(client, 1));
  ASSERT_OK(site.Stop(0));
  std::filesystem::remove_all(folder.path());
  site.Start(0);
  EXPECT_ERROR(PushOnes(client, 1), kDataLoss, "without its checkpoint folder");
}

TEST(SyncRecovery, ReadingPartsFromARestartedServerSaysToResume) {
  const TempDir folder;
  Site site(folder, 2, {.trainers = 1});
  Client client = site.Connect({.rank = 0});
  ASSERT_OK(PushOnes(client, 1));
  const int away_from_home = 1 - ShardMap(2).HomeOf("w");
  site.Crash(away_from_home);
  site.Start(away_from_home);
  EXPECT_ERROR(GetOne(client, "w"), kAborted, "resume");
}

TEST(SyncRecovery, AStoppingServerDoesNotCutOffTheStepsUploadToAnother) {
  const TempDir folder;
  Site site(folder, 2, {.trainers = 1});
  const int far = ShardMap(2).HomeOf("w");
  std::vector<std::string> servers = site.addresses();
  Relay relay(std::stoi(servers[far].substr(servers[far].rfind(':') + 1)));
  servers[far] = relay.address();
  {
    Client client = Must(Client::Connect({.servers = servers, .rank = 0, .shared_memory = false}));
    const LoDTensor large = Filled({512, 1024}, 1);
    ASSERT_OK(client.Declare("w", large, Sgd{}));
    auto stopping =
        std::async(std::launch::async, [&] { return site.Stop(1 - far, absl::Seconds(10)); });
    // If the stop has not begun by then, the push succeeds, and the step must be saved as well.
    stopping.wait_for(std::chrono::milliseconds(200));
    relay.Freeze(true);
    const Pending push = client.Push({{"w", large}});
    ASSERT_OK(stopping.get());
    relay.Freeze(false);
    EXPECT_TRUE(push.Wait().ok() || absl::IsAborted(push.Wait())) << push.Wait();
  }
  site.Start(1 - far);
  EXPECT_EQ(Must(site.Connect({.rank = 0}).Resume()).steps, 1);
}

TEST(SyncRecovery, PartsThatDisagreeOnAParametersDimsAreNotJoined) {
  const TempDir folder;
  {
    const Site site(folder, 2, {.trainers = 1});
    Client client = site.Connect();
    std::vector<Exchange> exchanges;
    for (Dims dims : {Dims{4, 2}, Dims{4, 1, 2}}) {
      Exchange& exchange = exchanges.emplace_back(Exchange{static_cast<int>(exchanges.size())});
      v1::Declare& declare = *exchange.request.mutable_declare();
      declare.set_name("w");
      declare.mutable_dims()->Add(dims.begin(), dims.end());
      declare.set_parts(2);
      declare.set_part(exchange.server);
      dims[0] = 2;
      exchange.values.push_back({"w", Ramp(dims)});
    }
    ASSERT_OK(RunRound(internal::ClientState::Of(client), "declare", absl::Seconds(60), exchanges));
  }
  EXPECT_ERROR(ReadCheckpointValues(folder.path()), kDataLoss, "different dims");
}

class LooseRecovery : public ::testing::TestWithParam<Mode> {};
INSTANTIATE_TEST_SUITE_P(Modes, LooseRecovery,
                         ::testing::Values(Mode::kAsync, Mode::kSsp, Mode::kGeo));

TEST_P(LooseRecovery, ReplayedStepsApplyOnceOnEveryServer) {
  const TempDir folder;
  Site site(folder, 2, {.trainers = 1, .mode = GetParam(), .geo_steps = 2, .checkpoint_keep = 9});
  {
    Client client = site.Connect({.rank = 0});
    ASSERT_OK(PushOnes(client, 4, "line 4"));
    ASSERT_OK(client.Checkpoint().Wait());
    ASSERT_OK(PushOnes(client, 4, "line 8"));
    site.Crash(1);
    site.Start(1);
    EXPECT_ERROR(client.Declare("w", Filled({32}, 0), Sgd{.lr = 1}), kAborted, "resume");
  }
  Client client = site.Connect({.rank = 0});
  const Progress progress = Must(client.Resume());
  EXPECT_EQ(progress.steps, 4);
  EXPECT_EQ(progress.position, "line 4");
  ASSERT_OK(PushOnes(client, 6));
  ASSERT_OK(client.Finish());
  EXPECT_THAT(GetFloats(client, "w"), Each(10));
}

TEST(Saving, TrainingWaitsWhenMemoryIsTooShortForBoth) {
  const TempDir folder;
  const Site site(folder, 1, {.trainers = 1, .max_memory_bytes = 18 * kMiB, .checkpoint_every = 1});
  Client client = site.Connect({.rank = 0, .shared_memory = false});
  const LoDTensor ones = Filled({1024, 1024}, 1);
  ASSERT_OK(client.Declare("w", ones, Adam{}));
  const auto one_row = Must(SelectedRows::Create({7}, 1024, Filled({1, 1024}, 1)));
  for (int step = 0; step < 5; ++step) ASSERT_OK(client.Push({{"w", one_row}}).Wait());
  ASSERT_OK(client.Finish());
  ASSERT_OK(client.WaitForTrainers());
  EXPECT_EQ(Must(ReadCheckpointValues(folder.path())).step, 5);
}

}  // namespace
}  // namespace sluice::test
