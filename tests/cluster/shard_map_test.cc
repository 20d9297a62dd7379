#include "cluster/shard_map.h"

#include <set>

#include "tests/support/testing.h"

namespace sluice::test {
namespace {

TEST(ShardMap, EpochZeroDealsShardsInTurn) {
  const ShardMap map(3);
  EXPECT_EQ(map.epoch(), 0);
  for (int shard = 0; shard < kShards; ++shard) EXPECT_EQ(map.ServerOfShard(shard), shard % 3);
  EXPECT_EQ(map.ServerOfId(77), ShardOf(77) % 3);
  EXPECT_EQ(ShardMap(kShards).ServerOfShard(kShards - 1), kShards - 1);
}

TEST(ShardMap, AVariablesHomeDependsOnItsLeafAlone) {
  const ShardMap map(7);
  EXPECT_EQ(map.HomeOf("w"), HashBytes("w") % 7);
  EXPECT_EQ(map.HomeOf("job/run/w"), map.HomeOf("w"));
}

TEST(ShardMap, EachPartIsOnItsOwnServerWhichKnowsThat) {
  const ShardMap map(5);
  for (const char* name : {"w", "b", "layer/kernel"}) {
    const uint32_t parts = map.PartsFor(3);
    std::set<int> holders;
    for (uint32_t part = 0; part < parts; ++part) holders.insert(map.ServerOfPart(name, part));
    EXPECT_EQ(holders.size(), 3);
    EXPECT_EQ(map.ServerOfPart(name, 0), map.HomeOf(name));
    for (int server = 0; server < map.servers(); ++server) {
      const std::optional<uint32_t> part = map.PartOn(server, name, parts);
      EXPECT_EQ(part.has_value(), holders.contains(server));
      EXPECT_TRUE(!part || map.ServerOfPart(name, *part) == server);
    }
  }
  EXPECT_EQ(map.PartsFor(0), 1);
  EXPECT_EQ(map.PartsFor(1000), 5);
}

}  // namespace
}  // namespace sluice::test
