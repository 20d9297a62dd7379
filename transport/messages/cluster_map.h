#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "proto/sluice.pb.h"

// What clients, servers and tools read off a cluster's map.
namespace sluice {

using MapPtr = std::shared_ptr<const v1::ClusterMap>;
using MapServer = v1::ClusterMap::Server;
using MapCopy = v1::ClusterMap::Copy;
using MapPartition = v1::ClusterMap::Partition;

// Null if it is not on the map.
const MapServer* FindServer(const v1::ClusterMap& map, uint64_t id);
// Empty while the partition has no primary.
std::string AddressOfPrimary(const v1::ClusterMap& map, int partition);

// Whether a backup on another running server is in sync.
bool HasBackup(const v1::ClusterMap& map, const MapPartition& partition);
// Whether a copy is being made, or is to change its role or go.
bool IsMoving(const MapPartition& partition);

struct ClusterSummary {
  // Of a table's 256.
  int shards_without_backup = 0;
  // Partitions.
  int moves = 0;
  int unserved = 0;
};
ClusterSummary Summarize(const v1::ClusterMap& map);

}  // namespace sluice
