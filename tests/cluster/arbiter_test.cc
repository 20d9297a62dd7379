#include "cluster/arbiter.h"

#include <fstream>
#include <thread>

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

v1::ClusterMap MapAfter(v1::ClusterMap map) {
  map.set_id(7);
  map.set_epoch(map.epoch() + 1);
  return map;
}

TEST(FolderArbiter, EachEpochHasOneWinnerAndBuildsOnTheOneBefore) {
  constexpr int kEpochs = 120;
  const TempDir folder;
  std::vector<std::jthread> servers;
  servers.reserve(4);
  for (int server = 1; server <= 4; ++server) {
    servers.emplace_back([&folder, server] {
      const std::unique_ptr<Arbiter> arbiter = Must(NewFolderArbiter(folder / "map"));
      for (v1::ClusterMap seen; seen.epoch() < kEpochs;) {
        v1::ClusterMap next = MapAfter(seen);
        next.add_servers()->set_id(server);
        arbiter->Propose(next).IgnoreError();
        const v1::ClusterMap newest = arbiter->Read().value_or(seen);
        ASSERT_EQ(newest.servers_size(), newest.epoch());
        for (int i = 0; i < seen.servers_size(); ++i)
          ASSERT_EQ(newest.servers(i).id(), seen.servers(i).id());
        seen = newest;
      }
    });
  }
  servers.clear();
  EXPECT_EQ(Must(Must(NewFolderArbiter(folder / "map"))->Read()).epoch(), kEpochs);
  EXPECT_LT(std::distance(std::filesystem::directory_iterator(folder / "map"), {}), 24);
}

TEST(FolderArbiter, TakesNoMapIntoAnEmptiedFolderAndNamesADamagedOne) {
  const TempDir folder;
  const std::unique_ptr<Arbiter> arbiter = Must(NewFolderArbiter(folder.path()));
  ASSERT_OK(arbiter->Propose(MapAfter(MapAfter({}))));
  EXPECT_EQ(Must(arbiter->Read()).epoch(), 0);
  std::ofstream(folder / "epoch-3") << "notes";
  EXPECT_ERROR(arbiter->Read(), kDataLoss, "epoch-3", "not a cluster's map");
}

}  // namespace
}  // namespace sluice::test
