#include "cluster/planner.h"

#include <algorithm>
#include <random>

#include "tests/support/testing.h"
#include "transport/messages/cluster_map.h"

namespace sluice::planner {
namespace {

// A cluster whose servers all plan in turn, and whose copies catch up at once.
class Simulation {
 public:
  Simulation(int servers, int backups, int partitions = 0) : partitions_(partitions) {
    map.set_backups(backups);
    for (int i = 0; i < servers; ++i) Start(Cat("server", i), servers);
    Settle();
  }

  uint64_t Start(const std::string& address, int founders = 0) {
    MapServer server;
    server.set_id(++last_server_);
    server.set_address(address);
    server.set_founders(founders);
    Register(map, server);
    return server.id();
  }

  absl::Status Change(uint64_t server, bool remove) {
    v1::Resize resize;
    resize.set_server(server);
    resize.set_remove(remove);
    return Resize(map, resize);
  }

  void SetState(uint64_t id, MapServer::State state) {
    std::ranges::find(*map.mutable_servers(), id, &MapServer::id)->set_state(state);
  }

  // Returns how many copies were made.
  int Settle() {
    int copies = 0;
    for (int round = 0; round < 100; ++round) {
      const v1::ClusterMap before = map;
      for (const MapServer& server : before.servers()) {
        if (server.state() == MapServer::UP) copies += PlanAs(server.id());
      }
      if (before.SerializeAsString() == map.SerializeAsString()) return copies;
    }
    ADD_FAILURE() << "the map never settles: " << map.DebugString();
    return copies;
  }

  // By server, for those that have any.
  std::map<uint64_t, int> Count(bool primaries) const {
    std::map<uint64_t, int> counts;
    for (const MapPartition& partition : map.partitions()) {
      for (int i = 0; i < partition.copies_size(); ++i) {
        if ((i == 0) == primaries) ++counts[partition.copies(i).server()];
      }
    }
    return counts;
  }

  std::vector<uint64_t> Origins() const {
    std::vector<uint64_t> origins(map.partitions_size());
    std::ranges::transform(map.partitions(), origins.begin(), &MapPartition::origin);
    return origins;
  }

  v1::ClusterMap map;

 private:
  int PlanAs(uint64_t server) {
    BackupReports reports;
    for (const MapPartition& partition : map.partitions()) {
      for (const MapCopy& copy : partition.copies()) {
        if (partition.copies(0).server() == server && !copy.in_sync())
          reports.caught_up.insert(copy.id());
      }
    }
    Plan(map, server, reports, partitions_);
    return static_cast<int>(reports.caught_up.size());
  }

  const int partitions_;
  uint64_t last_server_ = 0;
};

auto EachHas(int servers, int count) {
  using ::testing::_, ::testing::AllOf, ::testing::Each, ::testing::Pair, ::testing::SizeIs;
  return AllOf(SizeIs(servers), Each(Pair(_, count)));
}

TEST(Planner, FormsOnceAllFoundersHaveComeAndLeavesOthersAsSpares) {
  Simulation cluster(0, 1);
  cluster.Start("a", 2);
  const uint64_t spare = cluster.Start("spare");
  cluster.Settle();
  EXPECT_TRUE(cluster.map.partitions().empty());
  cluster.Start("b", 2);
  cluster.Settle();
  EXPECT_THAT(cluster.Count(true), EachHas(2, 6));
  EXPECT_THAT(cluster.Count(false), EachHas(2, 6));
  EXPECT_EQ(FindServer(cluster.map, spare)->role(), MapServer::SPARE);
  EXPECT_EQ(Summarize(cluster.map).shards_without_backup, 0);
}

TEST(Planner, LeavesRoomToGrowAndDividesEvenlyAtFirst) {
  for (const int servers : {1, 2, 5, 8, 40, 100, 256}) {
    const int partitions = DefaultPartitions(servers);
    EXPECT_EQ(partitions % servers, 0);
    EXPECT_LE(partitions, 256);
    EXPECT_GE(partitions, servers <= 85 ? std::max(12, 3 * servers) : servers);
  }
}

TEST(Planner, MovesNoMoreThanMustMove) {
  for (const int backups : {0, 1}) {
    Simulation cluster(2, backups);
    const int copies = 12 * (1 + backups);
    ASSERT_OK(cluster.Change(cluster.Start("c"), false));
    EXPECT_EQ(cluster.Settle(), copies / 3);
    ASSERT_OK(cluster.Change(cluster.Start("d"), false));
    EXPECT_EQ(cluster.Settle(), copies / 4);
    EXPECT_THAT(cluster.Count(true), EachHas(4, 3));
    ASSERT_OK(cluster.Change(1, true));
    EXPECT_EQ(cluster.Settle(), copies / 4);
    EXPECT_THAT(cluster.Count(true), EachHas(3, 4));
    EXPECT_THAT(cluster.Count(false), EachHas(3 * backups, 4));
    EXPECT_EQ(FindServer(cluster.map, 1), nullptr);
  }
}

TEST(Planner, PromotesOnlyABackupThatIsInSyncAndOnARunningServer) {
  Simulation cluster(3, 1, 3);
  MapPartition& partition = *cluster.map.mutable_partitions(0);
  const uint64_t primary = partition.copies(0).server();
  const uint64_t backup = partition.copies(1).server();
  const uint64_t third = 1 + 2 + 3 - primary - backup;
  cluster.SetState(primary, MapServer::DOWN);
  partition.mutable_copies(1)->set_in_sync(false);
  Plan(cluster.map, third, {});
  EXPECT_EQ(partition.copies(0).server(), primary);
  partition.mutable_copies(1)->set_in_sync(true);
  cluster.SetState(backup, MapServer::DOWN);
  Plan(cluster.map, third, {});
  ASSERT_EQ(partition.copies_size(), 2);
  EXPECT_EQ(partition.copies(0).server(), primary);
  cluster.SetState(backup, MapServer::UP);
  Plan(cluster.map, third, {});
  EXPECT_EQ(partition.copies(0).server(), backup);
}

TEST(Planner, APartitionBeginsAnewOnlyWhenItsLastCopyIsKnownToBeLost) {
  Simulation cluster(2, 0);
  const std::vector<uint64_t> origins = cluster.Origins();
  cluster.SetState(1, MapServer::DOWN);
  cluster.Settle();
  EXPECT_EQ(cluster.Origins(), origins);
  EXPECT_EQ(Summarize(cluster.map).unserved, 6);
  EXPECT_ERROR(cluster.Change(1, true), kFailedPrecondition, "server0", "only copy");
  cluster.Start("server0");
  cluster.Settle();
  int kept = 0;
  for (int i = 0; i < 12; ++i) kept += cluster.Origins()[i] == origins[i];
  EXPECT_EQ(kept, 6);
  EXPECT_THAT(cluster.Count(true), EachHas(2, 6));
}

TEST(Planner, RefusesToRemoveTheLastServerOrToAddOneThatWouldGetNothing) {
  Simulation cluster(1, 0, 1);
  EXPECT_ERROR(cluster.Change(1, true), kFailedPrecondition, "last running server");
  EXPECT_ERROR(cluster.Change(cluster.Start("b"), false), kFailedPrecondition, "--partitions");
}

TEST(Planner, AnyChangesOneAtATimeEndBalancedWithEveryPartitionKept) {
  for (int seed = 0; seed < 30; ++seed) {
    std::mt19937 random(seed);
    Simulation cluster(3, 1, 7 + seed % 9);
    const std::vector<uint64_t> origins = cluster.Origins();
    for (int change = 0; change < 12; ++change) {
      const int servers = cluster.map.servers_size();
      const MapServer chosen = cluster.map.servers(static_cast<int>(random() % servers));
      const uint64_t kind = random() % 4;
      if (kind == 0 && servers < 7) {
        ASSERT_OK(cluster.Change(cluster.Start(Cat(change)), false));
      } else if (kind == 1 && servers > 2) {
        ASSERT_OK(cluster.Change(chosen.id(), true));
      }
      if (kind == 2) cluster.Start(chosen.address());
      if (kind == 3) {
        cluster.SetState(chosen.id(), MapServer::DOWN);
        cluster.Settle();
        ASSERT_EQ(Summarize(cluster.map).unserved, 0);
        cluster.SetState(chosen.id(), MapServer::UP);
      }
      cluster.Settle();
      ASSERT_EQ(cluster.Origins(), origins);
      ASSERT_EQ(Summarize(cluster.map).shards_without_backup + Summarize(cluster.map).moves, 0);
      const int fewest = cluster.map.partitions_size() / cluster.map.servers_size();
      for (const auto& [server, count] : cluster.Count(true))
        ASSERT_THAT(count, ::testing::AnyOf(fewest, fewest + 1));
      for (const auto& [server, count] : cluster.Count(false)) ASSERT_LE(count, fewest + 2);
    }
  }
}

}  // namespace
}  // namespace sluice::planner
