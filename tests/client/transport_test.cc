#include <sys/stat.h>

#include <csignal>

#include "client/call/bulk_settings.h"
#include "core/thread/mutex.h"
#include "tests/client/pserver.h"
#include "tests/support/relay.h"
#include "transport/channel/lane_window.h"
#include "transport/poll_policy.h"

namespace sluice::test {
namespace {

using std::chrono::microseconds;

int QuickEventsUntilItPolls(PollPolicy& policy) {
  int events = 0;
  for (; !policy.polls(); ++events) policy.Record(true);
  return events;
}

TEST(Polling, BacksOffWhileItDoesNotPayAndRecovers) {
  PollPolicy policy;
  for (int run = PollPolicy::kShortestRun; run < 4 * PollPolicy::kLongestRun; run *= 2) {
    EXPECT_EQ(QuickEventsUntilItPolls(policy), std::min(run, PollPolicy::kLongestRun));
    policy.Record(false);
  }
  QuickEventsUntilItPolls(policy);
  for (int i = 0; i < PollPolicy::kWorthwhile; ++i) policy.Record(true);
  policy.Record(false);
  EXPECT_EQ(QuickEventsUntilItPolls(policy), PollPolicy::kShortestRun);
}

uint32_t WindowAfter(const std::vector<microseconds>& round_trips) {
  LaneWindow window = LaneWindow::Adaptive(kMiB);
  for (const microseconds round_trip : round_trips) {
    window.Take(Deadline());
    EXPECT_TRUE(window.Credit(1, Deadline() + round_trip));
  }
  return window.size();
}

TEST(Window, CoversTheShortestRoundTrip) {
  EXPECT_EQ(WindowAfter({microseconds(300)}), 4);
  EXPECT_EQ(WindowAfter({microseconds(3000)}), 8);
  EXPECT_EQ(WindowAfter({microseconds(50000)}), 16);
  EXPECT_EQ(WindowAfter({microseconds(50000), microseconds(300), microseconds(50000)}), 4);
}

TEST(Window, NeverFillsBeforeCreditIsDueAndRefusesUnearnedCredit) {
  for (size_t chunk_bytes = 64; chunk_bytes <= 16 * kMiB; chunk_bytes += chunk_bytes / 3) {
    LaneWindow window = LaneWindow::Adaptive(chunk_bytes);
    uint32_t taken = 0;
    for (; !window.full(); ++taken) window.Take(Deadline());
    EXPECT_GT(taken, LaneWindow::CreditBatch(chunk_bytes));
    EXPECT_GE(LaneWindow::CreditBatch(chunk_bytes), 1);
    EXPECT_FALSE(window.Credit(taken + 1, Deadline()));
  }
}

TEST(BulkLanes, OneIsEnoughOnlyWhereBothEndsShareFewCores) {
  EXPECT_EQ(DefaultBulkLanes({.servers = {"127.0.0.1:1"}, .data_sockets = false}, 2), 1);
  EXPECT_EQ(DefaultBulkLanes({.servers = {"127.0.0.1:1"}}, 2), 2);
  EXPECT_EQ(DefaultBulkLanes({.servers = {"ps0:1"}}, 2), 2);
  EXPECT_EQ(DefaultBulkLanes({.servers = {"127.0.0.1:1"}}, 64), 8);
  EXPECT_EQ(DefaultBulkLanes({.servers = {"ps0:1", "ps1:1"}}, 16), 4);
}

TEST(BulkLanes, ASmallCallOvertakesALargeOne) {
  for (const int connections : {1, 3}) {
    Mutex mutex;
    std::string order;
    Cluster cluster(1);
    Relay relay(cluster.server(0).port());
    Client client = Must(Client::Connect(
        {.servers = {relay.address()}, .connections = connections, .shared_memory = false}));
    relay.Freeze(true);
    for (const auto& [name, floats] : {std::pair{"L", 16 * kMiB}, {"s", 1}}) {
      client.Put({{name, Filled({static_cast<int64_t>(floats)}, 1)}})
          .Then([&, letter = name](const absl::Status& status) {
            MutexLock lock(mutex);
            order += status.ok() ? letter : "?";
          });
    }
    relay.Freeze(false);
    ASSERT_TRUE(Eventually([&] {
      MutexLock lock(mutex);
      return order.size() == 2;
    }));
    EXPECT_EQ(order, "sL");
  }
}

// The descriptors of a process that are shared segments.
std::vector<std::string> SegmentsOf(pid_t pid) {
  std::vector<std::string> paths;
  for (const auto& entry : std::filesystem::directory_iterator(Cat("/proc/", pid, "/fd"))) {
    std::error_code closed;
    const std::string target = std::filesystem::read_symlink(entry, closed);
    if (target.starts_with("/memfd:sluice-")) paths.push_back(entry.path());
  }
  return paths;
}

void ExpectLargeRoundTrip(Client& client) {
  const LoDTensor tensor = Pattern(DType::kUInt8, {17 * kMiB + 3});
  EXPECT_OK(client.Put({{"w", tensor}}).Wait());
  EXPECT_TRUE(Same(Must(GetOne(client, "w")), tensor));
}

TEST(SharedMemory, IsPrivateNamelessAndGoneWithEitherEnd) {
  PserverProcess server;
  const pid_t pid = server.process().pid();
  auto connect = [&] {
    Client client = Must(Client::Connect({.servers = {server.address()}, .connections = 1}));
    ExpectLargeRoundTrip(client);
    EXPECT_TRUE(Eventually([] { return SegmentsOf(getpid()).size() == 1; }));
    return client;
  };
  {
    const Client client = connect();
    struct stat file {};
    ASSERT_EQ(stat(SegmentsOf(pid).at(0).c_str(), &file), 0);
    EXPECT_EQ(file.st_mode & ALLPERMS, S_IRUSR | S_IWUSR);
    EXPECT_EQ(file.st_nlink, 0);
  }
  EXPECT_TRUE(Eventually([&] { return SegmentsOf(pid).empty(); }));
  const Client client = connect();
  server.process().Signal(SIGKILL);
  EXPECT_TRUE(Eventually([] { return SegmentsOf(getpid()).empty(); }));
}

TEST(SharedMemory, AServerInAnotherProcessNamespaceIsReachedOverTheSocket) {
  std::vector<std::string> command = {"unshare", "--pid", "--mount-proc", "--kill-child", "true"};
  if (RunProcess(command).status != 0) GTEST_SKIP() << "cannot make a process namespace here";
  command.back() = Binary("pserver");
  command.insert(command.end(), {"--listen", "127.0.0.1:0"});
  Process server(command);
  const std::string line = Must(server.WaitForLine("listening on"));
  Relay relay(std::stoi(line.substr(line.rfind(':') + 1)));
  Client client = Must(Client::Connect({.servers = {relay.address()}}));
  ExpectLargeRoundTrip(client);
  EXPECT_GT(relay.bytes_passed(), 34 * kMiB);
  EXPECT_TRUE(SegmentsOf(getpid()).empty());
}

}  // namespace
}  // namespace sluice::test
