// What two different versions can ask of each other.
#include "tests/transport/memory_cluster.h"

namespace sluice::test {
namespace {

const Version kReleaseOne;
const Version kNewer = {"9.1.0", {"other", "puts", "pushes"}};

// As if a Put and a push were newer than release 1.
OperationTraits TraitsWithCapabilities(const v1::Request& request) {
  OperationTraits traits = TraitsOf(request);
  if (request.has_put()) traits.capability = "puts";
  if (request.train().gradients() > 0) traits.capability = "pushes";
  return traits;
}

// A request whose operation is in no schema.
v1::Request RequestFromTheFuture() {
  v1::Request request;
  v1::Request::GetReflection()->MutableUnknownFields(&request)->AddLengthDelimited(999, "");
  return request;
}

class Versions : public MemoryCluster {
 protected:
  Client& ConnectWithNewOperations(const std::vector<MemoryRoute*>& routes,
                                   ClientOptions options = {}) {
    Client& client = Connect(routes, std::move(options));
    internal::ClientState::Of(client).traits_of = TraitsWithCapabilities;
    return client;
  }

  const std::string own_ = Version::Current().Name();
};

TEST_F(Versions, AreStatedInHelloAndWelcome) {
  MemoryRoute& route = RouteTo(StartServer({}, kNewer));
  const v1::Welcome& welcome = internal::ClientState::Of(Connect({&route})).job;
  EXPECT_EQ(welcome.version(), "9.1.0");
  EXPECT_THAT(welcome.capabilities(), ::testing::ElementsAreArray(kNewer.capabilities));
  EXPECT_THAT(route.hello().version(), ::testing::MatchesRegex("[0-9]+\\.[0-9]+\\.[0-9]+"));
  EXPECT_EQ(Version::Of(route.hello()).capabilities, Version::Current().capabilities);
}

TEST_F(Versions, ThisOneHasEveryCapabilityThatAnOperationNeeds) {
  const auto* operations = v1::Request::descriptor()->FindOneofByName("op");
  for (int i = 0; i < operations->field_count(); ++i) {
    v1::Request request;
    v1::Request::GetReflection()->MutableMessage(&request, operations->field(i));
    EXPECT_TRUE(Version::Current().Has(TraitsOf(request).capability)) << request.DebugString();
  }
}

TEST_F(Versions, OnlyTheCallThatNeedsAMissingCapabilityIsRefused) {
  for (const Version& version : {kReleaseOne, Version{"0.0.7", {"other"}}}) {
    MemoryRoute& route = RouteTo(StartServer({}, version));
    Client& client = ConnectWithNewOperations({&route});
    EXPECT_ERROR(client.Put({{"w", Ramp({2})}}).Wait(), kUnimplemented, "put", "\"puts\"",
                 route.address(), version.number.empty() ? "release 1" : "0.0.7", own_);
    EXPECT_OK(client.List());
    EXPECT_EQ(route.requests(), 1);
  }
  Client& client = ConnectWithNewOperations({&RouteTo(StartServer({}, kNewer))});
  EXPECT_OK(client.Put({{"w", Ramp({2})}}).Wait());
}

TEST_F(Versions, ANewerDTypeIsNotSentToReleaseOne) {
  Client& client = Connect({&RouteTo(StartServer({}, kReleaseOne))});
  EXPECT_ERROR(client.Put({{"w", Pattern(DType::kUInt16, {2})}}).Wait(), kUnimplemented,
               "more-dtypes", own_);
  EXPECT_OK(client.Put({{"w", Pattern(DType::kBFloat16, {2})}}).Wait());
}

TEST_F(Versions, ARefusedCallReachesNoServerNotEvenInAnEarlierRound) {
  MemoryRoute& newer = RouteTo(StartServer({}, kNewer));
  MemoryRoute& older = RouteTo(StartServer({}, kReleaseOne));
  Client& client = ConnectWithNewOperations({&newer, &older}, {.split_bytes = kKiB});
  // The larger variables are staged on both servers before a Put commits them.
  for (const int64_t floats : {2, 1000}) {
    std::vector<NamedVariable> variables(8);
    for (size_t i = 0; i < variables.size(); ++i) variables[i] = {Cat("v", i), Ramp({floats})};
    EXPECT_ERROR(client.Put(variables).Wait(), kUnimplemented, older.address(), "release 1");
  }
  Settle();
  EXPECT_EQ(newer.requests() + older.requests(), 0);
}

TEST_F(Versions, ATrainerGoesOnAfterARefusedPush) {
  Client& trainer = ConnectWithNewOperations({&RouteTo(StartServer({.trainers = 1}, kNewer)),
                                              &RouteTo(StartServer({.trainers = 1}, kReleaseOne))},
                                             {.rank = 0, .split_bytes = 8});
  ASSERT_OK(trainer.Declare("w", Ramp({4}), Sgd{.lr = 1}));
  const absl::Status refused = trainer.Push({{"w", Ramp({4})}}).Wait();
  EXPECT_ERROR(refused, kUnimplemented, "\"pushes\"");
  EXPECT_THAT(std::string(refused.message()), ::testing::Not(::testing::HasSubstr("taken")));
  EXPECT_OK(trainer.Push({}).Wait());
  EXPECT_TRUE(Same(Must(Read(trainer, "w")), Ramp({4})));
}

TEST_F(Versions, AQueuedCallIsNotSentToAnOlderServerThatTookOver) {
  MemoryServer& newer = StartServer({}, kNewer);
  MemoryRoute& route = RouteTo(newer);
  Client& client = ConnectWithNewOperations({&route});
  KillServer(newer);
  Settle();
  const Pending put = client.Put({{"w", Ramp({2})}});
  StartServer({}, kReleaseOne).Serve(route);
  Advance(absl::Milliseconds(500));
  EXPECT_ERROR(put.Wait(), kUnimplemented, "release 1", own_);
  EXPECT_EQ(route.requests(), 0);
}

TEST_F(Versions, AServerNamesBothForAnOperationThatItDoesNotKnow) {
  Client& client = Connect({&RouteTo(StartServer({}, {"0.0.7"}))});
  internal::ClientState& state = internal::ClientState::Of(client);
  EXPECT_ERROR(RunRound(state, "it", absl::Seconds(1), ToAll(state, RequestFromTheFuture())),
               kUnimplemented, "it is version \"0.0.7\"", "the client is " + own_);
  EXPECT_OK(client.List());
}

TEST(VersionName, IsOneShortLineWhateverThePeerSent) {
  EXPECT_EQ(Version::Of(v1::Hello()).Name(), "release 1");
  const std::string name = Version{std::string(100000, '\n')}.Name();
  EXPECT_LT(name.size(), 2000);
  EXPECT_EQ(name.find('\n'), std::string::npos);
}

}  // namespace
}  // namespace sluice::test
