#include "server/cluster/map_changes.h"

#include <array>

#include "core/status.h"

namespace sluice {
namespace {

void DescribeServers(const v1::ClusterMap& before, const v1::ClusterMap& now,
                     std::vector<std::string>& lines) {
  constexpr std::array kStates = {" is back", " is down", " is stopping", " has stopped"};
  constexpr std::array kRoles = {" is a spare", " is a member", " is leaving"};
  for (const MapServer& server : now.servers()) {
    const MapServer* earlier = FindServer(before, server.id());
    if (earlier == nullptr) {
      lines.push_back(server.address() + " has started");
    } else if (earlier->state() != server.state() && MapServer::State_IsValid(server.state())) {
      lines.push_back(server.address() + kStates.at(server.state()));
    } else if (earlier->role() != server.role() && MapServer::Role_IsValid(server.role())) {
      lines.push_back(server.address() + kRoles.at(server.role()));
    }
  }
}

}  // namespace

std::vector<std::string> DescribeChanges(const v1::ClusterMap& before, const v1::ClusterMap& now,
                                         uint64_t self) {
  std::vector<std::string> lines;
  if (before.epoch() != 0) DescribeServers(before, now, lines);
  if (now.partitions().empty()) return lines;
  if (before.partitions_size() != now.partitions_size()) {
    lines.push_back(Cat("the cluster has ", now.partitions_size(), " partitions"));
    return lines;
  }
  int taken = 0;
  int lost = 0;
  for (int i = 0; i < now.partitions_size(); ++i) {
    const MapPartition& partition = now.partitions(i);
    const MapPartition& earlier = before.partitions(i);
    if (partition.copies().empty() || partition.copies(0).server() != self) continue;
    if (partition.origin() != earlier.origin()) {
      ++lost;
    } else if (partition.term() != earlier.term()) {
      ++taken;
    } else if (partition.failures() > earlier.failures()) {
      lines.push_back(Cat("a copy of partition ", i, " has failed: ", partition.error()));
    }
  }
  if (taken > 0) lines.push_back(Cat("this server takes over ", taken, " of the partitions"));
  if (lost > 0)
    lines.push_back(Cat("no copy is left of ", lost, " of the partitions; they begin anew here"));
  const int unprotected = Summarize(now).shards_without_backup;
  if (now.backups() > 0 && !now.ended() &&
      (unprotected == 0) != (Summarize(before).shards_without_backup == 0))
    lines.push_back(unprotected == 0 ? "every shard has a backup"
                                     : Cat(unprotected, " shards have no backup"));
  return lines;
}

}  // namespace sluice
