#include "tests/collective/ranks.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <optional>

#include "sluice/job.h"
#include "sluice/server.h"
#include "tests/support/process.h"

namespace sluice::test {
namespace {

constexpr char kRankMarker[] = "SLUICE_TEST_IS_RANK";

CommunicatorOptions OptionsOfThisRank(const RingSetup& setup) {
  const Job job = Must(FindJob());
  const bool on_gpu = setup.devices[job.rank] == 'g';
  CommunicatorOptions options = CommunicatorOptions::For(
      job, std::vector<Place>(setup.places, on_gpu ? Place::Cuda() : Place::Host()));
  options.timeout = absl::Seconds(60);
  options.heterogeneous = !setup.nodes.empty();
  if (options.heterogeneous) options.node = setup.nodes.substr(job.rank, 1);
  options.share_gpu = true;
  PrepareProcessToShareGpu();
  return options;
}

}  // namespace

ReservedEndpoints::ReservedEndpoints(int count) {
  for (int i = 0; i < count; ++i) {
    const int fd = sockets_.emplace_back(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
    const int on = 1;
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof(address);
    EXPECT_EQ(bind(fd, reinterpret_cast<sockaddr*>(&address), size), 0);
    EXPECT_EQ(getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size), 0);
    endpoints_.push_back(Cat("127.0.0.1:", ntohs(address.sin_port)));
  }
}

std::ostream& operator<<(std::ostream& out, const RingSetup& setup) {
  out << setup.devices << (setup.way == RingSetup::kPserver ? "_pserver" : "_endpoints");
  if (!setup.nodes.empty()) out << "_nodes_" << setup.nodes;
  return setup.places == 1 ? out : out << "_places_" << setup.places;
}

void RingTest::SetUp() {
  const RingSetup& setup = GetParam();
  if (setup.devices.find('g') != std::string::npos) {
    SKIP_WITHOUT_GPU();
  }
  if (setup.devices.find('c') != std::string::npos || !setup.nodes.empty() || setup.places > 1) {
    SKIP_WITHOUT_GLOO();
  }
}

void RingTest::RunRanks(const std::function<void(CommunicatorOptions)>& body,
                        const std::vector<int>& victims) {
  if (std::getenv(kRankMarker) != nullptr) return body(OptionsOfThisRank(GetParam()));

  Environment environment = {{kRankMarker, "1"},         {"SLUICE_WORLD", Cat(world())},
                             {"SLUICE_TOKEN", "secret"}, {"NCCL_SOCKET_IFNAME", "lo"},
                             {"GTEST_TOTAL_SHARDS", ""}, {"GTEST_SHARD_INDEX", ""}};
  const ReservedEndpoints endpoints(world());
  std::optional<Server> server;
  if (GetParam().way == RingSetup::kPserver) {
    server = Must(Server::Start({.threads = 1, .credentials = {.token = "secret"}}));
    environment["SLUICE_SERVERS"] = server->address();
  } else {
    std::string& list = environment["SLUICE_ENDPOINTS"];
    for (const std::string& endpoint : endpoints.all())
      list += (list.empty() ? "" : ",") + endpoint;
  }
  const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
  const std::vector<std::string> command = {
      Binary("collective_test"), Cat("--gtest_filter=", test.test_suite_name(), ".", test.name())};
  std::deque<Process> ranks;
  for (int rank = 0; rank < world(); ++rank) {
    environment["SLUICE_RANK"] = Cat(rank);
    ranks.emplace_back(command, environment);
  }
  for (int rank = 0; rank < world(); ++rank) {
    if (std::count(victims.begin(), victims.end(), rank) > 0) continue;
    EXPECT_EQ(Must(ranks[rank].Wait()), 0) << "rank " << rank << ":\n" << ranks[rank].output();
    EXPECT_THAT(ranks[rank].out(), ::testing::ContainsRegex("(PASSED|FAILED) +] 1 test"));
  }
}

}  // namespace sluice::test
