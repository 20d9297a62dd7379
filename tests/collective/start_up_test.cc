#include <future>

#include "collective/bootstrap/preflight.h"
#include "sluice/server.h"
#include "tests/collective/ranks.h"
#include "tests/support/process.h"

namespace sluice::test {
namespace {

using ::testing::HasSubstr;

// Each rank is a thread that joins and meets the others at a barrier.
std::vector<absl::Status> FormAll(const std::vector<CommunicatorOptions>& ranks) {
  std::vector<std::future<absl::Status>> threads;
  threads.reserve(ranks.size());
  for (const CommunicatorOptions& options : ranks) {
    threads.push_back(std::async(std::launch::async, [&options]() -> absl::Status {
      ASSIGN_OR_RETURN(Communicator ring, Communicator::Create(options));
      return ring.Barrier();
    }));
  }
  std::vector<absl::Status> results(ranks.size());
  for (size_t i = 0; i < ranks.size(); ++i) results[i] = threads[i].get();
  return results;
}

TEST(StartUp, BadOptionsAreRefusedAtOnce) {
  const auto create = [](CommunicatorOptions options) {
    return Communicator::Create(std::move(options));
  };
  EXPECT_ERROR(create({.rank = -1, .world = 2}), kInvalidArgument, "rank -1");
  EXPECT_ERROR(create({.rank = 2, .world = 2}), kInvalidArgument, "rank 2", "world of 2");
  EXPECT_ERROR(create({.world = 2}), kInvalidArgument, "place to meet");
  EXPECT_ERROR(create({.places = {}}), kInvalidArgument, "0 places");
  EXPECT_ERROR(create({.world = 3, .endpoints = {"a:1", "b:1"}}), kInvalidArgument, "2 endpoints");
  EXPECT_ERROR(create({.world = 2, .endpoints = {"a:1", "a:1"}}), kInvalidArgument,
               "rank 0 and rank 1");
  const ReservedEndpoints endpoints(2);
  EXPECT_ERROR(create({.world = 2, .endpoints = endpoints.all(), .interface = "::2"}),
               kInvalidArgument, "\"::2\"", "lo (127.0.0.1)");
}

TEST(StartUp, ADifferentWorldSizeIsRefusedOnBothRanks) {
  const Server server = Must(Server::Start({.threads = 1}));
  for (const absl::Status& status :
       FormAll({{.rank = 0, .world = 2, .servers = {server.address()}},
                {.rank = 1, .world = 3, .servers = {server.address()}}})) {
    EXPECT_ERROR(status, kInvalidArgument, "rank 0", "rank 1", "world size");
  }
}

TEST(StartUp, TwoRanksThatEachListThemselvesFirstAreRefused) {
  const ReservedEndpoints endpoints(2);
  const std::vector<std::string>& list = endpoints.all();
  for (const absl::Status& status :
       FormAll({{.world = 2, .endpoints = list}, {.world = 2, .endpoints = {list[1], list[0]}}})) {
    EXPECT_ERROR(status, kInvalidArgument, "rank 0", "another order");
  }
}

TEST(StartUp, TwoRanksThatEachListTheOtherFirstAreRefused) {
  const ReservedEndpoints endpoints(2);
  const std::vector<std::string>& list = endpoints.all();
  for (const absl::Status& status :
       FormAll({{.rank = 1, .world = 2, .endpoints = list},
                {.rank = 1, .world = 2, .endpoints = {list[1], list[0]}}})) {
    EXPECT_ERROR(status, kInvalidArgument, "rank 1", "another order");
  }
}

TEST(StartUp, ARankThatNeverArrivesIsNamed) {
  const ReservedEndpoints endpoints(3);
  CommunicatorOptions options = {.world = 3, .endpoints = endpoints.all()};
  options.timeout = absl::Seconds(2);
  EXPECT_ERROR(Communicator::Create(options), kDeadlineExceeded, "rank 1, rank 2 did not arrive");
  options.rank = 1;
  options.timeout = absl::Milliseconds(300);
  EXPECT_THAT(Communicator::Create(options).status().ToString(),
              HasSubstr("cannot reach rank 0 at " + endpoints.all()[0]));
}

TEST(StartUp, RingsFormAtOnceOnTheSameEndpointsWhichAreThenFree) {
  SKIP_WITHOUT_GLOO();
  const ReservedEndpoints endpoints(2);
  std::vector<CommunicatorOptions> ranks(6, {.world = 2, .endpoints = endpoints.all()});
  for (int i = 0; i < 6; ++i) {
    ranks[i].rank = i % 2;
    ranks[i].ring = i / 2;
  }
  for (const absl::Status& status : FormAll(ranks)) EXPECT_OK(status);
  for (const std::string& endpoint : endpoints.all()) {
    EXPECT_OK(Server::Start({.listen = endpoint, .threads = 1}));
  }
}

TEST(StartUp, ACoordinatorAloneIsEnough) {
  SKIP_WITHOUT_GLOO();
  const ReservedEndpoints endpoints(1);
  for (const absl::Status& status :
       FormAll({{.rank = 0, .world = 2, .coordinator = endpoints.all()[0], .interface = "lo"},
                {.rank = 1, .world = 2, .coordinator = endpoints.all()[0]}})) {
    EXPECT_OK(status);
  }
}

TEST(StartUp, TheGenerationIsARestartCountOnlyIfAllRanksShareIt) {
  EXPECT_EQ(CommunicatorOptions::For({.restart = 2}).generation, 2);
  EXPECT_EQ(CommunicatorOptions::For({.restart = 2, .restart_is_per_host = true}).generation, 0);
}

TEST(StartUp, AWrongTokenIsRefused) {
  const Server server = Must(Server::Start({.threads = 1, .credentials = {.token = "right"}}));
  EXPECT_ERROR(Communicator::Create(
                   {.world = 2, .servers = {server.address()}, .credentials = {.token = "wrong"}}),
               kUnauthenticated, "token");
}

TEST(StartUp, ARingOutlivesItsPserver) {
  SKIP_WITHOUT_GLOO();
  Server server = Must(Server::Start({.threads = 1}));
  const auto join = [&](int rank) {
    return Must(Communicator::Create({.rank = rank, .world = 2, .servers = {server.address()}}));
  };
  auto joining = std::async(std::launch::async, join, 1);
  Communicator first = join(0);
  Communicator second = joining.get();
  ASSERT_OK(server.Stop());
  auto waiting = std::async(std::launch::async, [&] { return second.Barrier(); });
  EXPECT_OK(first.Barrier());
  EXPECT_OK(waiting.get());
}

TEST(StartUp, AdviceNamesTheSettingToChange) {
  EXPECT_ERROR(collective::AddNcclAdvice(DeadlineExceeded("late")), kDeadlineExceeded, "late",
               "NCCL_SOCKET_IFNAME");
  // /proc has no room at all.
  EXPECT_THAT(collective::CheckSharedMemory("/proc").value_or(""),
              ::testing::AllOf(HasSubstr("only 0 B"), HasSubstr("--shm-size")));
}

Finished Launch(int servers, int trainers, const std::vector<std::string>& program) {
  std::vector<std::string> command = {Binary("sluice"), "launch",      "--servers", Cat(servers),
                                      "--trainers",     Cat(trainers), "--"};
  command.insert(command.end(), program.begin(), program.end());
  return RunProcess(command, {{"NCCL_SOCKET_IFNAME", "lo"}});
}

TEST(Check, ThreeRanksPassWithNoServer) {
  SKIP_WITHOUT_GLOO();
  const Finished run =
      Launch(0, 3, {Binary("sluice"), "check", "--device", "cpu", "--max-bytes", "1MiB"});
  EXPECT_EQ(run.status, 0) << run.err;
  for (const char* text : {"rank 2: host ", "interface lo", "Gloo", "1 MiB", "bus", "passed"}) {
    EXPECT_THAT(run.out, HasSubstr(text));
  }
}

TEST(Check, ARankAloneSaysThatItTestedNoNetwork) {
  const Finished run =
      RunProcess({Binary("sluice"), "check", "--device", "cpu", "--max-bytes", "1KiB"});
  EXPECT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.out, HasSubstr("tests no network"));
}

TEST(Check, AFlagOutOfRangeIsNamed) {
  for (const std::string flag : {"--max-bytes=0", "--max-bytes=1000TiB", "--timeout=0"}) {
    const Finished run = RunProcess({Binary("sluice"), "check", flag});
    EXPECT_EQ(run.status, 1);
    EXPECT_THAT(run.err, HasSubstr(flag.substr(0, flag.find('=')) + " must be"));
  }
}

TEST(Check, WithoutNcclAGpuRingIsUnsupported) {
  const Finished run = RunProcess({Binary("sluice"), "check", "--device", "cuda"},
                                  {{"SLUICE_NCCL_LIBRARY", "/nonexistent/libnccl.so"}});
  EXPECT_NE(run.status, 0);
  EXPECT_THAT(run.err, ::testing::AllOf(HasSubstr("unsupported"), HasSubstr("NCCL")));
}

TEST(GpuCheck, TwoRanksShareAGpuWhenAsked) {
  SKIP_WITHOUT_GPU();
  const Finished run =
      Launch(0, 2, {Binary("sluice"), "check", "--share-gpu", "--max-bytes", "1MiB"});
  EXPECT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.out,
              ::testing::AllOf(HasSubstr("NCCL"), HasSubstr("GPU 0"), HasSubstr("passed")));
}

void ExpectTheExampleSumsToThree(const std::string& backend) {
  const Finished run = Launch(1, 2, {Binary("nccl_ring")});
  EXPECT_EQ(run.status, 0) << run.err;
  EXPECT_THAT(run.out, HasSubstr("rank 1 of 2 over " + backend + ": the sum is 3"));
}

TEST(RingExample, SumsToThree) {
  SKIP_WITHOUT_GLOO();
  ExpectTheExampleSumsToThree(GpuCount() > 0 ? "NCCL" : "Gloo");
}

TEST(GpuRingExample, SumsToThree) {
  SKIP_WITHOUT_GPU();
  ExpectTheExampleSumsToThree("NCCL");
}

}  // namespace
}  // namespace sluice::test
