#include <unistd.h>

#include <csignal>
#include <future>

#include "client/status.h"
#include "core/hash.h"
#include "core/memory/memory_budget.h"
#include "tests/client/pserver.h"
#include "tests/support/relay.h"
#include "tests/support/sanitizer.h"

namespace sluice::test {
namespace {

TEST(BrokenLink, APushWhoseReplyIsLostAppliesOnce) {
  Cluster cluster(1, {.trainers = 1, .mode = Mode::kAsync});
  Relay relay(cluster.server(0).port());
  Client trainer = Must(Client::Connect({.servers = {relay.address()}, .rank = 0}));
  Client witness = cluster.Connect();
  ASSERT_OK(trainer.Declare("w", Filled({2}, 0), Sgd{.lr = 1}));
  relay.DropReplies();
  const Scope scope;
  const Pending push = trainer.PushPull({{"w", Filled({2}, 1)}}, scope);
  ASSERT_OK(GetOne(witness, "w", {.min_version = 2}));
  relay.Cut();
  ASSERT_OK(push.Wait());
  EXPECT_TRUE(Same(Must(scope.Find("w")), Filled({2}, -1)));
  EXPECT_TRUE(Same(Must(GetOne(witness, "w")), Filled({2}, -1)));
}

TEST(BrokenLink, CutsInTheMiddleOfTransfersLoseAndRepeatNothing) {
  constexpr int kSteps = 150;
  Cluster cluster(1, {.trainers = 1});
  Relay relay(cluster.server(0).port());
  Client client = Must(Client::Connect(
      {.servers = {relay.address()}, .rank = 0, .chunk_bytes = 4 * kKiB, .shared_memory = false}));
  ASSERT_OK(client.Declare("w", Filled({5000}, 0), Sgd{.lr = 1}));
  relay.CutEvery(300 * kKiB);
  const Scope scope;
  for (int step = 1; step <= kSteps; ++step) {
    const Pending put = client.Put({{"count", Ramp({3000})}});
    const Pending early = client.Push({{"w", Filled({5000}, 1)}}, {.end_step = false});
    ASSERT_OK(client.PushPull({{"w", Filled({5000}, 1)}}, scope, {.in_place = true}).Wait());
    ASSERT_TRUE(Same(Must(scope.Find("w")), Filled({5000}, -2 * step)));
    ASSERT_OK(put.Wait());
    ASSERT_EQ(put.version("count"), step);
  }
  EXPECT_GT(relay.cuts(), 10);
}

// With small chunks, most of them are never sent. With a single one, which is more than the sockets
// hold, gRPC is still reading the tensor when its owner changes it. The server then gets the whole
// payload ahead of the notice that it was abandoned, and only the missing seal holds it back.
TEST(BrokenLink, ATimedOutPutNeverAppliesWhatItsOwnerWroteAfterwards) {
  for (const bool single_chunk : {false, true}) {
    SCOPED_TRACE(single_chunk ? "one chunk" : "many chunks");
    Cluster cluster(1);
    Relay relay(cluster.server(0).port());
    Client client = Must(Client::Connect({.servers = {relay.address()},
                                          .chunk_bytes = single_chunk ? 16 * kMiB : 0,
                                          .shared_memory = false}));
    const LoDTensor tensor = Filled({single_chunk ? int64_t{4 * kMiB} : int64_t{8 * kMiB}}, 1);
    relay.Freeze(true);
    EXPECT_ERROR(client.Put({{"w", tensor}}, {.timeout = absl::Milliseconds(1)}).Wait(),
                 kDeadlineExceeded, "put", relay.address());
    for (float& value : tensor.span<float>()) value = 2;
    relay.Freeze(false);
    EXPECT_TRUE(Must(client.List()).empty())
        << "its last element is " << GetFloats(client, "w").back();
    if (single_chunk) {
      EXPECT_GT(relay.bytes_passed(), tensor.buffer().size());
    }
  }
}

TEST(LostPeer, AFrozenTrainerIsNamedToTheOthers) {
  Cluster cluster(1, {.trainers = 2, .heartbeat_timeout = absl::Seconds(1)});
  Relay relay(cluster.server(0).port());
  Client alive = cluster.Connect({.rank = 0});
  const Client frozen = Must(Client::Connect({.servers = {relay.address()}, .rank = 1}));
  relay.Freeze(true);
  EXPECT_ERROR(alive.Push({}).Wait(), kUnavailable, "trainer 1", "silent");
}

TEST(LostPeer, AKilledOrFrozenServerIsNamed) {
  for (const int signal : {SIGKILL, SIGSTOP}) {
    PserverProcess server({"--trainers", "2"});
    Client client = Must(
        Client::Connect({.servers = {server.address()}, .rank = 0, .timeout = absl::Seconds(2)}));
    const Pending push = client.Push({});
    server.process().Signal(signal);
    EXPECT_ERROR(push.Wait(), kUnavailable, "lost server " + server.address());
  }
}

TEST(LostPeer, ACallThatTimesOutNamesEveryServerThatItWaitedFor) {
  Cluster cluster(2, {.trainers = 1});
  Relay first(cluster.server(0).port());
  Relay second(cluster.server(1).port());
  Client client =
      Must(Client::Connect({.servers = {first.address(), second.address()}, .rank = 0}));
  first.Freeze(true);
  second.Freeze(true);
  EXPECT_ERROR(client.Push({}, {.timeout = absl::Milliseconds(50)}).Wait(), kDeadlineExceeded,
               first.address(), second.address());
  first.Freeze(false);
  second.Freeze(false);
}

TEST(LostPeer, TrainersNoticeAServerThatRestartedEmptyAndReadersGoOn) {
  PserverProcess first({"--trainers", "1"});
  PserverProcess second({"--trainers", "1"});
  Relay relay(first.port());
  Client client = Must(Client::Connect({.servers = {relay.address()}, .rank = 0}));
  Client other = Must(Client::Connect({.servers = {relay.address()}}));
  ASSERT_OK(client.Declare("w", Ramp({2}), Sgd{}));
  relay.Retarget(second.port());
  relay.Cut();
  EXPECT_ERROR(client.Push({{"w", Ramp({2})}}).Wait(), kDataLoss, relay.address(), "restarted");
  EXPECT_ERROR(client.Declare("w", Ramp({2}), Sgd{}), kDataLoss, "restarted");
  EXPECT_THAT(Must(other.List()), ::testing::IsEmpty());
  EXPECT_OK(other.Put({{"x", Ramp({2})}}).Wait());
}

TEST(Connect, WaitsForAServerThatStartsLater) {
  Cluster cluster(1);
  const Relay dead_end(0);
  Relay relay(std::stoi(dead_end.address().substr(10)));
  const std::string name = "localhost" + relay.address().substr(9);
  EXPECT_ERROR(Client::Connect({.servers = {name}, .timeout = absl::Milliseconds(100)}),
               kUnavailable, "cannot reach server " + name);
  auto connecting = std::async([&] { return Client::Connect({.servers = {name}}).status(); });
  EXPECT_EQ(connecting.wait_for(std::chrono::milliseconds(100)), std::future_status::timeout);
  relay.Retarget(cluster.server(0).port());
  EXPECT_OK(connecting.get());
}

TEST(Connect, IgnoresHttpProxies) {
  const Cluster cluster(1);
  const Relay proxy(0);
  const auto variables = {"http_proxy", "https_proxy", "grpc_proxy"};
  for (const char* name : variables) setenv(name, ("http://" + proxy.address()).c_str(), 1);
  unsetenv("no_proxy");
  EXPECT_OK(Client::Connect({.servers = cluster.addresses(), .timeout = absl::Seconds(20)}));
  for (const char* name : variables) unsetenv(name);
}

TEST(Pserver, ExitsZeroOnceItsTrainersHaveFinishedAndLeft) {
  PserverProcess server({"--trainers", "1"});
  {
    Client client = Must(Client::Connect({.servers = {server.address()}, .rank = 0}));
    ASSERT_OK(client.Declare("w", Ramp({2}), Sgd{}));
    ASSERT_OK(client.Finish());
    EXPECT_TRUE(Same(Must(GetOne(client, "w")), Ramp({2})));
  }
  EXPECT_EQ(Must(server.process().Wait()), 0);
}

TEST(Pserver, SigtermLetsATransferFinishAndFailsWaits) {
  PserverProcess server({"--drain-timeout", "100"});
  Relay relay(server.port());
  Client client = Must(Client::Connect({.servers = {relay.address()}, .shared_memory = false}));
  Client waiter = Must(Client::Connect({.servers = {server.address()}}));
  const Pending wait = waiter.Get({"never"}, Scope(), {.min_version = 1});
  const Pending put = client.Put({{"w", Filled({16 * kMiB}, 1)}});
  ASSERT_TRUE(Eventually([&] { return Must(FetchStatus(waiter))[0].memory_bytes() > kMiB; }));
  relay.Freeze(true);
  server.process().Signal(SIGTERM);
  EXPECT_ERROR(wait.Wait(), kUnavailable, "stopping");
  relay.Freeze(false);
  EXPECT_OK(put.Wait());
  EXPECT_EQ(Must(server.process().Wait()), 0);
}

TEST(Pserver, RefusesABusyPortAMisspeltFlagAndOpenDoors) {
  const PserverProcess first;
  for (const auto& [flags, named] : std::vector<std::pair<std::vector<std::string>, std::string>>{
           {{"--listen", first.address()}, first.address()},
           {{"--trainres", "2"}, "--trainres"},
           {{"--listen", "0.0.0.0:0"}, "--insecure"}}) {
    const Finished run =
        RunProcess({Binary("pserver"), flags[0], flags[1]}, {{"SLUICE_TOKEN", ""}});
    EXPECT_NE(run.status, 0);
    EXPECT_THAT(run.err, ::testing::HasSubstr(named));
  }
}

// The local addresses, in the kernel's hexadecimal, of the sockets on which `pid` listens.
std::vector<std::string> ListeningAddresses(pid_t pid) {
  std::string own;
  for (const auto& fd : std::filesystem::directory_iterator(Cat("/proc/", pid, "/fd"))) {
    own += std::filesystem::read_symlink(fd);
  }
  std::vector<std::string> addresses;
  for (const char* table : {"tcp", "tcp6"}) {
    std::ifstream file(Cat("/proc/", pid, "/net/", table));
    for (std::string line; std::getline(file, line);) {
      std::istringstream stream(line);
      const std::vector<std::string> columns(std::istream_iterator<std::string>(stream), {});
      if (columns[3] == "0A" && own.find(Cat("socket:[", columns[9], "]")) != std::string::npos) {
        addresses.push_back(columns[1]);
      }
    }
  }
  return addresses;
}

TEST(Pserver, OnLoopbackBindsNothingElse) {
  PserverProcess server;
  EXPECT_THAT(ListeningAddresses(server.process().pid()),
              ::testing::ElementsAre(::testing::HasSubstr("0100007F:")));
}

// What a process holds at one moment.
struct Footprint {
  uint64_t resident_kib = 0;
  int64_t descriptors = 0;
  int grpc_timer_threads = 0;
  std::vector<std::string> other_threads;  // Their names.
};

Footprint FootprintOf(pid_t pid) {
  using std::filesystem::directory_iterator;
  Footprint footprint = {
      .resident_kib = ProcessFigure(pid, "VmRSS"),
      .descriptors = std::distance(directory_iterator(Cat("/proc/", pid, "/fd")), {})};
  for (const auto& thread : directory_iterator(Cat("/proc/", pid, "/task"))) {
    std::string name;
    std::getline(std::ifstream(thread.path() / "comm"), name);
    // The kernel cuts "grpc_global_timer" to 15 characters.
    if (name == "grpc_global_tim") {
      ++footprint.grpc_timer_threads;
    } else {
      footprint.other_threads.push_back(name);
    }
  }
  return footprint;
}

// gRPC starts another timer thread whenever a timer fires and leaves none of them idle. That first
// happens about 0.1 s after connecting, which on a fast machine is after the warm-up. So a round in
// which that pool grew is repeated, and it must stop growing. Nothing else may grow in any round.
TEST(Pserver, StaysFlatOverTenThousandSteps) {
  constexpr int kMaxRounds = 3;
  PserverProcess server({"--trainers", "1"});
  Client client = Must(Client::Connect({.servers = {server.address()}, .rank = 0}));
  ASSERT_OK(client.Declare("w", Ramp({256}), Adam{}));
  const Scope scope;
  auto train_and_measure = [&](int steps) {
    for (int i = 0; i < steps && !HasFailure(); ++i) {
      EXPECT_OK(client.PushPull({{"w", Ramp({256})}}, scope).Wait());
    }
    return std::array{FootprintOf(server.process().pid()), FootprintOf(getpid())};
  };
  const std::array first = train_and_measure(1000);
  std::array previous = first;
  bool timer_threads_grew = true;
  for (int round = 0; round < kMaxRounds && timer_threads_grew; ++round) {
    const std::array now = train_and_measure(10000);
    timer_threads_grew = false;
    for (const int side : {0, 1}) {
      SCOPED_TRACE(side == 0 ? "in the server" : "in the client");
      // AddressSanitizer holds freed memory back.
      if (!kSanitized) {
        EXPECT_LT(now[side].resident_kib, first[side].resident_kib + 1024);
      }
      EXPECT_LE(now[side].descriptors, first[side].descriptors);
      EXPECT_LE(now[side].other_threads.size(), first[side].other_threads.size())
          << ::testing::PrintToString(first[side].other_threads) << " became "
          << ::testing::PrintToString(now[side].other_threads);
      timer_threads_grew |= now[side].grpc_timer_threads > previous[side].grpc_timer_threads;
    }
    previous = now;
  }
  EXPECT_FALSE(timer_threads_grew) << "gRPC started a timer thread in every round";
  EXPECT_LE(Must(FetchStatus(client))[0].remembered_calls(), 2);
}

class Huge : public ::testing::TestWithParam<uint64_t> {};
INSTANTIATE_TEST_SUITE_P(Mebibytes, Huge, ::testing::Values(2560, 4100));

TEST_P(Huge, PutAddsLittleBeyondTheTensorAndGetReturnsIt) {
  const uint64_t bytes = GetParam() * kMiB;
  if (kSanitized || MemoryBudget::MachineBytes() < 3 * bytes) {
    GTEST_SKIP() << "needs an unsanitized build and " << 3 * bytes / kGiB << " GiB of memory";
  }
  PserverProcess server;
  Client client = Must(Client::Connect({.servers = {server.address()}, .shared_memory = false}));
  const std::array pids = {getpid(), server.process().pid()};
  std::ofstream("/proc/self/clear_refs") << 5;  // Resets the peak.
  const std::array before = {ProcessFigure(pids[0], "VmRSS"), ProcessFigure(pids[1], "VmRSS")};
  const LoDTensor tensor = Pattern(DType::kUInt8, {static_cast<int64_t>(bytes)});
  auto digest = [&] { return HashBytes({tensor.span<char>().data(), bytes}); };
  const uint64_t sent = digest();
  ASSERT_OK(client.Put({{"huge", tensor}}).Wait());
  for (const int side : {0, 1}) {
    EXPECT_LE((ProcessFigure(pids[side], "VmHWM") - before[side]) * kKiB, bytes + 256 * kMiB);
  }
  std::memset(tensor.buffer().data(), 0, bytes);
  const Scope scope;
  scope.Set("huge", tensor);
  ASSERT_OK(client.Get({"huge"}, scope, {.in_place = true}).Wait());
  EXPECT_EQ(digest(), sent);
}

}  // namespace
}  // namespace sluice::test
