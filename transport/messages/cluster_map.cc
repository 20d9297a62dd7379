#include "transport/messages/cluster_map.h"

#include <algorithm>

#include "core/hash.h"

namespace sluice {
namespace {

bool IsOnRunningServer(const v1::ClusterMap& map, const MapCopy& copy) {
  const MapServer* server = FindServer(map, copy.server());
  return server != nullptr && server->state() == MapServer::UP;
}

}  // namespace

const MapServer* FindServer(const v1::ClusterMap& map, uint64_t id) {
  const auto found = std::ranges::find(map.servers(), id, &MapServer::id);
  return found != map.servers().end() ? &*found : nullptr;
}

std::string AddressOfPrimary(const v1::ClusterMap& map, int partition) {
  if (partition >= map.partitions_size() || map.partitions(partition).copies().empty()) return "";
  const MapServer* server = FindServer(map, map.partitions(partition).copies(0).server());
  return server != nullptr ? server->address() : "";
}

bool HasBackup(const v1::ClusterMap& map, const MapPartition& partition) {
  return std::ranges::any_of(partition.copies(), [&](const MapCopy& copy) {
    return copy.in_sync() && copy.server() != partition.copies(0).server() &&
           IsOnRunningServer(map, copy);
  });
}

bool IsMoving(const MapPartition& partition) {
  return std::ranges::any_of(partition.copies(), [&](const MapCopy& copy) {
    const bool is_primary = copy.id() == partition.copies(0).id();
    return !copy.in_sync() || copy.goal() != (is_primary ? MapCopy::PRIMARY : MapCopy::BACKUP);
  });
}

ClusterSummary Summarize(const v1::ClusterMap& map) {
  ClusterSummary summary;
  for (const MapPartition& partition : map.partitions()) {
    summary.moves += IsMoving(partition);
    summary.unserved += partition.copies().empty() || !IsOnRunningServer(map, partition.copies(0));
  }
  for (int shard = 0; shard < kShards && !map.partitions().empty(); ++shard)
    summary.shards_without_backup += !HasBackup(map, map.partitions(shard % map.partitions_size()));
  return summary;
}

}  // namespace sluice
