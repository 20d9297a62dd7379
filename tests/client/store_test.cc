#include <thread>

#include "client/status.h"
#include "core/gpu/gpu.h"
#include "core/memory/block_pool.h"
#include "tests/support/cluster.h"
#include "tests/support/relay.h"

namespace sluice::test {
namespace {

struct StoreSetUp {
  int servers;
  bool shared_memory;
};

// Small chunks and an early split bring every path within reach of small tensors.
class Stored : public ::testing::TestWithParam<StoreSetUp> {
 protected:
  Client Connect() const {
    return cluster_.Connect({.chunk_bytes = 4 * kKiB,
                             .split_bytes = 16 * kKiB,
                             .shared_memory = GetParam().shared_memory});
  }

  uint64_t ServerBytes() {
    uint64_t bytes = 0;
    for (const auto& status : Must(FetchStatus(client_))) bytes += status.memory_bytes();
    return bytes;
  }

  Cluster cluster_{GetParam().servers};
  Client client_ = Connect();
};

std::string NameOfSetUp(const ::testing::TestParamInfo<StoreSetUp>& info) {
  return Cat(info.param.servers, "Servers", info.param.shared_memory ? "Shared" : "Tcp");
}

const auto kStoreSetUps =
    ::testing::Values(StoreSetUp{1, false}, StoreSetUp{3, false}, StoreSetUp{2, true});
INSTANTIATE_TEST_SUITE_P(Transports, Stored, kStoreSetUps, NameOfSetUp);

std::vector<NamedVariable> EveryKind() {
  LoDTensor sequences = Pattern(DType::kFloat32, {3001, 7}, 1);
  EXPECT_OK(sequences.SetLoD({{0, 1, 3}, {0, 2, 2, 3001}}));
  std::vector<int64_t> rows(1001);
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = i * 7919 % 5000;
  NcclId id;
  id.bytes[5] = std::byte{9};
  std::vector<NamedVariable> all = {
      {"sequences", sequences},
      {"sparse", Must(SelectedRows::Create(rows, 5000, Pattern(DType::kFloat64, {1001, 9}, 2)))},
      {"no rows", Must(SelectedRows::Create({}, 10, Ramp({0, 4})))},
      {"empty", Ramp({3, 0})},
      {"scalar", Ramp({}, 7)},
      {"two rows", Pattern(DType::kUInt8, {2, 40001})},
      {std::string(4096, 'n'), id}};
  for (const int dtype : {0, 1, 2, 3, 4, 5, 6, 20, 21, 22}) {
    all.push_back({Cat("type", dtype), Pattern(static_cast<DType>(dtype), {1111, 3}, dtype)});
  }
  return all;
}

std::vector<std::string> NamesIn(const std::vector<NamedVariable>& variables) {
  std::vector<std::string> names;
  names.reserve(variables.size());
  for (const NamedVariable& variable : variables) names.push_back(variable.name);
  return names;
}

TEST_P(Stored, EveryKindComesBackAsItWasPut) {
  const std::vector<NamedVariable> all = EveryKind();
  for (int round = 1; round <= 3; ++round) {
    const Pending put = client_.Put(all);
    ASSERT_OK(put.Wait());
    const Scope scope;
    const Pending get = client_.Get(NamesIn(all), scope);
    ASSERT_OK(get.Wait());
    for (const NamedVariable& variable : all) {
      EXPECT_TRUE(Same(Must(scope.Find(variable.name)), variable.value)) << variable.name;
      EXPECT_EQ(put.version(variable.name), round);
      EXPECT_EQ(get.version(variable.name), round);
    }
  }
}

TEST_P(Stored, ThousandsOfCallsInFlightKeepTheOrderOfWrites) {
  std::vector<Pending> calls;
  calls.reserve(2000);
  for (int i = 0; i < 2000; ++i) {
    calls.push_back(client_.Put({{Cat("v", i % 50), Filled({i % 40 == 0 ? 9000 : 2}, i)}}));
  }
  for (int k = 0; k < 50; ++k) EXPECT_EQ(GetFloats(client_, Cat("v", k))[1], 1950 + k);
  for (const Pending& call : calls) ASSERT_OK(call.Wait());
}

TEST_P(Stored, ScopesFallBackListAndDrop) {
  ASSERT_OK(
      client_.Put({{"w", Ramp({9000})}, {"a/b/w", Ramp({2})}, {"a/x", Ramp({9000, 2})}}).Wait());
  EXPECT_TRUE(Same(Must(GetOne(client_, "a/b/c/w")), Ramp({2})));
  EXPECT_TRUE(Same(Must(GetOne(client_, "a/w")), Ramp({9000})));
  const std::vector<VariableInfo> listed = Must(client_.List("a"));
  ASSERT_EQ(listed.size(), 2);
  EXPECT_EQ(listed[0].name, "a/b/w");
  EXPECT_EQ(listed[1].dims, (Dims{9000, 2}));
  ASSERT_OK(client_.DropScope("a"));
  EXPECT_ERROR(GetOne(client_, "a/x"), kNotFound, "\"a/x\"");
  ASSERT_OK(client_.Delete("w"));
  EXPECT_ERROR(client_.Delete("w"), kNotFound, "\"w\"");
  EXPECT_TRUE(Must(client_.List()).empty());
}

TEST_P(Stored, ReplacedAndDeletedPartsAreFreed) {
  constexpr uint64_t kSize = 4 * kMiB;
  for (int i = 0; i < 3; ++i) ASSERT_OK(client_.Put({{"w", Filled({kSize / 4}, i)}}).Wait());
  EXPECT_TRUE(Eventually([&] { return ServerBytes() / kMiB == kSize / kMiB; }));
  ASSERT_OK(client_.Put({{"w", Ramp({2})}, {"s/v", Filled({kSize / 4}, 1)}}).Wait());
  ASSERT_OK(client_.DropScope("s"));
  EXPECT_TRUE(Eventually([&] { return ServerBytes() < kMiB; }));
}

TEST_P(Stored, FarMoreWaitingGetsThanThreadsAreAllAnswered) {
  const Scope scope;
  std::vector<Pending> gets;
  gets.reserve(1500);
  for (int i = 0; i < 1500; ++i) gets.push_back(client_.Get({"late"}, scope, {.min_version = 2}));
  ASSERT_OK(client_.Put({{"late", Ramp({2}, 1)}}).Wait());
  EXPECT_FALSE(gets[0].WaitFor(absl::ZeroDuration()));
  ASSERT_OK(client_.Put({{"late", Ramp({2}, 2)}}).Wait());
  for (const Pending& get : gets) ASSERT_OK(get.Wait());
  EXPECT_TRUE(Same(Must(scope.Find("late")), Ramp({2}, 2)));
}

TEST_P(Stored, AWaitEndsByDeadlineOrCancelAndLeavesNothingBehind) {
  EXPECT_ERROR(GetOne(client_, "w", {.timeout = absl::Milliseconds(20), .min_version = 1}),
               kDeadlineExceeded, "nobody put", "\"w\"");
  const Pending get = client_.Get({"w"}, Scope(), {.min_version = 1});
  get.Cancel();
  EXPECT_ERROR(get.Wait(), kCancelled, "get");
  for (const auto& status : Must(FetchStatus(client_))) EXPECT_EQ(status.waiting_requests(), 0);
}

TEST_P(Stored, AFailedGetLeavesTheScopeAlone) {
  ASSERT_OK(client_.Put({{"a", Ramp({2})}, {"b", Ramp({9000})}}).Wait());
  const Scope scope;
  EXPECT_ERROR(client_.Get({"a", "b", "missing"}, scope).Wait(), kNotFound, "missing");
  EXPECT_TRUE(scope.Names().empty());
}

TEST_P(Stored, InPlaceFillsTheCallersTensor) {
  ASSERT_OK(client_.Put({{"w", Ramp({9000})}}).Wait());
  const Scope scope;
  const LoDTensor mine = Filled({9000}, 0);
  scope.Set("w", mine);
  ASSERT_OK(client_.Get({"w"}, scope, {.in_place = true}).Wait());
  EXPECT_TRUE(Same(mine, Ramp({9000})));
  scope.Set("w", Ramp({3}));
  EXPECT_ERROR(client_.Get({"w"}, scope, {.in_place = true}).Wait(), kInvalidArgument, "[9000]",
               "[3]");
}

TEST_P(Stored, AReaderNeverSeesAMixOfTwoWriters) {
  ASSERT_OK(client_.Put({{"w", Filled({30000}, 0)}}).Wait());
  std::vector<std::jthread> writers;
  for (int writer = 1; writer <= 2; ++writer) {
    writers.emplace_back([this, writer] {
      Client own = Connect();
      for (int i = 0; i < 30; ++i) {
        EXPECT_OK(own.Put({{"w", Filled({30000}, writer * 100 + i)}}).Wait());
      }
    });
  }
  for (int i = 0; i < 60; ++i) {
    const std::vector<float> seen = GetFloats(client_, "w");
    ASSERT_EQ(std::count(seen.begin(), seen.end(), seen[0]), seen.size());
  }
}

TEST_P(Stored, AFollowerGetsWholeVersionsWhileTheWriterRunsAhead) {
  constexpr int kVersions = 40;
  auto weights = [](uint64_t version) {
    LoDTensor rows = Filled({1000, 16}, 0);
    for (uint64_t v = 1; v <= version; ++v) rows.span<float>()[v * 331 % 1000 * 16] = v;
    return std::vector<NamedVariable>{
        {"rows", rows}, {"all", Filled({9000}, version)}, {"fixed", Ramp({5})}, {"id", NcclId()}};
  };
  const std::jthread writer([&] {
    Client own = Connect();
    for (int version = 1; version <= kVersions; ++version) {
      const Pending published = own.Publish("model", weights(version));
      EXPECT_OK(published.Wait());
      EXPECT_EQ(published.version("model"), version);
    }
  });
  const Scope scope;
  for (uint64_t have = 0; have < kVersions;) {
    const Pending next = client_.Follow("model", have, scope, {.in_place = have % 2 == 1});
    ASSERT_OK(next.Wait());
    ASSERT_GT(next.version("model"), have);
    have = next.version("model");
    for (const NamedVariable& expected : weights(have)) {
      ASSERT_TRUE(Same(Must(scope.Find(expected.name)), expected.value)) << expected.name;
    }
  }
}

TEST_P(Stored, ACancelledPutDoesNotLetLaterOnesPassEarlierOnes) {
  const Pending slow = client_.Put({{"x", Filled({kMiB}, 1)}});
  client_.Put({{"x", Filled({1}, 2)}}).Cancel();
  ASSERT_OK(client_.Put({{"x", Filled({1}, 3)}}).Wait());
  ASSERT_OK(slow.Wait());
  EXPECT_TRUE(Same(Must(GetOne(client_, "x")), Filled({1}, 3)));
}

TEST(ServerOrder, AnotherOrderIsRefusedOnceDataIsPlaced) {
  const Cluster cluster(2);
  ASSERT_OK(cluster.Connect({.split_bytes = 8}).Put({{"x", Ramp({8})}}).Wait());
  Client swapped =
      Must(Client::Connect({.servers = {cluster.addresses()[1], cluster.addresses()[0]}}));
  EXPECT_ERROR(swapped.Put({{"x", Ramp({2})}}).Wait(), kFailedPrecondition, "same order");
}

TEST(Published, AFollowerStartsAfreshAfterARestartAndDropsWhatIsGone) {
  Cluster before(1);
  Cluster after(1);
  Relay relay(before.server(0).port());
  Client reader = Must(Client::Connect({.servers = {relay.address()}}));
  const Scope scope;
  ASSERT_OK(before.Connect().Publish("m", {{"a", Ramp({2}, 1)}, {"old", Ramp({2})}}).Wait());
  ASSERT_OK(reader.Follow("m", 0, scope).Wait());
  const Pending interrupted = reader.Follow("m", 1, scope);
  for (const float b : {7, 8}) {
    ASSERT_OK(after.Connect().Publish("m", {{"a", Ramp({2}, 7)}, {"b", Ramp({2}, b)}}).Wait());
  }
  relay.Retarget(after.server(0).port());
  relay.Cut();
  EXPECT_ERROR(interrupted.Wait(), kAborted, "restarted");
  ASSERT_OK(reader.Follow("m", 1, scope).Wait());
  EXPECT_TRUE(Same(Must(scope.Find("a")), Ramp({2}, 7)));
  EXPECT_THAT(scope.Names(), ::testing::ElementsAre("a", "b"));
}

TEST(Published, OnlyTheChangedRowsTravel) {
  Cluster cluster(1);
  Relay relay(cluster.server(0).port());
  Client writer = cluster.Connect();
  Client reader = Must(Client::Connect({.servers = {relay.address()}, .shared_memory = false}));
  const LoDTensor rows = Ramp({4096, 64});
  const Scope scope;
  ASSERT_OK(writer.Publish("m", {{"rows", rows}, {"same", Ramp({100000})}}).Wait());
  ASSERT_OK(reader.Follow("m", 0, scope).Wait());
  for (const int row : {7, 4000}) {
    rows.span<float>()[row * 64] = -1;
    ASSERT_OK(writer.Publish("m", {{"rows", rows}, {"same", Ramp({100000})}}).Wait());
  }
  const uint64_t before = relay.bytes_passed();
  ASSERT_OK(reader.Follow("m", 1, scope).Wait());
  EXPECT_LT(relay.bytes_passed() - before, 16 * kKiB);
  EXPECT_TRUE(Same(Must(scope.Find("rows")), rows));
  EXPECT_ERROR(reader.Follow("m", 3, scope, {.timeout = absl::Milliseconds(10)}).Wait(),
               kDeadlineExceeded, "version 4", "at version 3");
}

TEST(Published, AKeptVersionCanBeReadAndRolledBackTo) {
  const Cluster cluster(2);
  Client client = cluster.Connect({.split_bytes = 1024});
  const auto weights = [](int version) {
    LoDTensor tensor = Ramp({100, 16});
    tensor.span<float>()[version * 300] = -1;
    return tensor;
  };
  for (int version = 1; version <= 4; ++version) {
    const LoDTensor tensor = weights(version);
    ASSERT_OK(client.Publish("m", {{"w", tensor}, {"tied", tensor}}, {.keep = 3}).Wait());
  }
  const Scope scope;
  ASSERT_OK(client.Follow("m", 0, scope, {.version = 2}).Wait());
  EXPECT_TRUE(Same(Must(scope.Find("tied")), weights(2)));
  EXPECT_ERROR(client.Follow("m", 0, Scope(), {.version = 1}).Wait(), kNotFound, "versions 2 to 4");
  const Pending back = client.RollBack("m", 3);
  ASSERT_OK(back.Wait());
  EXPECT_EQ(back.version("m"), 5);
  ASSERT_OK(client.Follow("m", 2, scope, {.in_place = true}).Wait());
  for (const char* name : {"w", "tied"}) EXPECT_TRUE(Same(Must(scope.Find(name)), weights(3)));
  EXPECT_ERROR(client.Put({{"x", Ramp({1})}}, {.keep = 2}).Wait(), kInvalidArgument, "published");
  EXPECT_ERROR(client.Get({"x"}, scope, {.version = 2}).Wait(), kInvalidArgument, "published");
}

TEST(Published, ABaseThatWasWrittenToIsNoticedAndLeftAsItIs) {
  const Cluster cluster(1);
  Client client = cluster.Connect();
  const LoDTensor tensor = Ramp({1000});
  const Scope scope;
  ASSERT_OK(client.Publish("m", {{"w", tensor}}).Wait());
  ASSERT_OK(client.Follow("m", 0, scope).Wait());
  const LoDTensor held = Must(scope.Get<LoDTensor>("w"));
  held.span<float>()[900] = -1;
  tensor.span<float>()[5] = -2;
  ASSERT_OK(client.Publish("m", {{"w", tensor}}).Wait());
  EXPECT_ERROR(client.Follow("m", 1, scope, {.in_place = true}).Wait(), kDataLoss, "\"w\"",
               "follow again");
  EXPECT_NE(held.span<float>()[5], -2);
  ASSERT_OK(client.Follow("m", 1, scope, {.in_place = true}).Wait());
  EXPECT_TRUE(Same(held, tensor));
}

TEST(SharedMemory, CarriesTheBulkDataUnlessEitherEndDeclines) {
  for (const bool server_offers : {true, false}) {
    Cluster cluster(1, {.shared_memory = server_offers});
    Relay relay(cluster.server(0).port());
    Client client = Must(Client::Connect({.servers = {relay.address()}}));
    const LoDTensor tensor = Pattern(DType::kUInt8, {4 * kMiB});
    auto socket_bytes_of_a_round_trip = [&] {
      const uint64_t before = relay.bytes_passed();
      EXPECT_OK(client.Put({{"w", tensor}}).Wait());
      EXPECT_TRUE(Same(Must(GetOne(client, "w")), tensor));
      return relay.bytes_passed() - before;
    };
    socket_bytes_of_a_round_trip();  // Opens the bulk lanes.
    EXPECT_TRUE(
        Eventually([&] { return (socket_bytes_of_a_round_trip() < kMiB) == server_offers; }));
  }
}

TEST(Limits, AFullServerRefusesAndGoesOn) {
  Cluster cluster(2, {.max_memory_bytes = 8 * kMiB, .shared_memory = false});
  Client client = cluster.Connect();
  ASSERT_OK(client.Put({{"w", Ramp({3})}}).Wait());
  EXPECT_ERROR(client.Put({{"w", Filled({5 * kMiB}, 1)}}).Wait(), kResourceExhausted, "\"w\"",
               "--max-memory");
  EXPECT_TRUE(Same(Must(GetOne(client, "w")), Ramp({3})));
  EXPECT_OK(client.Put({{"w", Filled({3 * kMiB}, 1)}}).Wait());
}

TEST(Limits, BadNamesAndOptionsAreRefusedByName) {
  Cluster cluster(1);
  Client client = cluster.Connect();
  EXPECT_ERROR(client.Put({{"a//b", NcclId()}}).Wait(), kInvalidArgument, "a//b");
  EXPECT_ERROR(client.Put({{"a", NcclId()}, {"a", NcclId()}}).Wait(), kInvalidArgument, "twice");
  EXPECT_ERROR(Client::Connect({.servers = {"localhost"}}), kInvalidArgument, "localhost");
  EXPECT_ERROR(client.Declare("w", Ramp({2}), Sgd{}), kFailedPrecondition, "--trainers");
}

class GpuStored : public Stored {};
INSTANTIATE_TEST_SUITE_P(GpuTransports, GpuStored, kStoreSetUps, NameOfSetUp);

TEST_P(GpuStored, DenseAndSparseGoToTheServersAndBack) {
  SKIP_WITHOUT_GPU();
  const std::vector<NamedVariable> all = EveryKind();
  std::vector<NamedVariable> on_gpu = all;
  for (NamedVariable& variable : on_gpu) {
    if (const auto* dense = std::get_if<LoDTensor>(&variable.value)) {
      variable.value = Must(dense->CopyTo(Place::Cuda()));
    } else if (const auto* rows = std::get_if<SelectedRows>(&variable.value)) {
      variable.value = Must(SelectedRows::Wrap(rows->rows_buffer(), rows->height(),
                                               Must(rows->value().CopyTo(Place::Cuda()))));
    }
  }
  for (int round = 0; round < 3; ++round) {
    const Scope scope;
    ASSERT_OK(client_.Put(on_gpu).Wait());
    ASSERT_OK(client_.Get(NamesIn(all), scope, {.place = Place::Cuda()}).Wait());
    for (const NamedVariable& one : all) EXPECT_TRUE(Same(Must(scope.Find(one.name)), one.value));
    EXPECT_EQ(Must(scope.Get<SelectedRows>("sparse")).value().place(), Place::Cuda());
    EXPECT_EQ(Must(scope.Get<LoDTensor>("sequences")).place(), Place::Cuda());
  }
  EXPECT_TRUE(Eventually([] { return BlockPool::Pinned().usage().lent_bytes == 0; }));
}

TEST_P(GpuStored, APutSendsTheResultOfASlowKernel) {
  SKIP_WITHOUT_GPU();
  const auto stream = Must(gpu::NewStream(0));
  const Buffer result = Must(Ramp({50000}).CopyTo(Place::Cuda())).buffer();
  const LoDTensor tensor = Must(LoDTensor::Zeros(DType::kFloat32, {50000}, Place::Cuda()));
  StallStream(stream.get(), 200);
  ASSERT_OK(gpu::CopyAsync(0, tensor.buffer().data(), result.data(), result.size(), stream.get()));
  ASSERT_OK(client_.Put({{"w", tensor}}, {.stream = stream.get()}).Wait());
  EXPECT_TRUE(Same(Must(GetOne(client_, "w")), Ramp({50000})));
}

TEST_P(GpuStored, AFollowerPatchesRowsOnTheGpu) {
  SKIP_WITHOUT_GPU();
  const LoDTensor rows = Ramp({1000, 16});
  const Scope scope;
  for (uint64_t have = 0; have < 3; ++have) {
    rows.span<float>()[have * 5000] = -1;
    ASSERT_OK(client_.Publish("m", {{"rows", Must(rows.CopyTo(Place::Cuda()))}}).Wait());
    ASSERT_OK(
        client_.Follow("m", have, scope, {.place = Place::Cuda(), .in_place = have == 2}).Wait());
    EXPECT_TRUE(Same(Must(scope.Find("rows")), rows));
  }
}

TEST(GpuSend, CancelledMidwayLeavesNoPinnedBytesLent) {
  SKIP_WITHOUT_GPU();
  Cluster cluster(1);
  Relay relay(cluster.server(0).port());
  {
    Client client = Must(Client::Connect({.servers = {relay.address()}, .shared_memory = false}));
    relay.Freeze(true);
    const Pending put =
        client.Put({{"w", Must(LoDTensor::Zeros(DType::kUInt8, {256 * kMiB}, Place::Cuda()))}});
    ASSERT_TRUE(Eventually([] { return BlockPool::Pinned().usage().lent_bytes > 0; }));
    put.Cancel();
    EXPECT_ERROR(put.Wait(), kCancelled, "put");
    relay.Freeze(false);
    EXPECT_TRUE(Eventually([] { return BlockPool::Pinned().usage().lent_bytes == 0; }));
    EXPECT_TRUE(Must(client.List()).empty());
  }
}

}  // namespace
}  // namespace sluice::test
