#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "absl/status/status.h"
#include "proto/sluice.pb.h"

// The rules by which one map of a cluster follows from another, as pure functions. A server applies
// them to the newest map that it knows, and proposes the result to the arbiter. So each change is
// made to the very map that it was worked out from, or not at all. cluster/failover.pml is their
// model.
//
// Nothing that was acknowledged is lost, because only a backup that is in sync becomes a primary,
// and a primary acknowledges nothing without such a backup until a map has taken that away.
namespace sluice::planner {

// What a server knows of the backups of its primaries, by the ids of those copies.
struct BackupReports {
  std::set<uint64_t> caught_up;
  // With the reason, which is empty if nothing is wrong with the backup's server.
  std::map<uint64_t, std::string> failed;
  // Primaries of which the server has no state.
  std::set<uint64_t> lost;
};

// How many partitions a cluster gets that begins with that many servers.
int DefaultPartitions(int servers);

// Puts a server that has just started on the map. It takes the place of an earlier one with its
// address, whose copies are thus known to be lost.
void Register(v1::ClusterMap& map, const v1::ClusterMap::Server& server);

// Makes a server a member, or has it leave. Does nothing if that is so already.
absl::Status Resize(v1::ClusterMap& map, const v1::Resize& resize);

// Everything that follows from the servers' roles and states. `self` is the server that proposes,
// and `partitions` counts if the cluster forms now, with 0 for the default.
void Plan(v1::ClusterMap& map, uint64_t self, const BackupReports& reports, int partitions = 0);

}  // namespace sluice::planner
