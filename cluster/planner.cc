#include "cluster/planner.h"

#include <algorithm>

#include "cluster/placement.h"
#include "core/hash.h"
#include "core/status.h"

namespace sluice::planner {
namespace {

using Map = v1::ClusterMap;
using Server = Map::Server;
using Copy = Map::Copy;
using Partition = Map::Partition;

template <typename Element, typename Matches>
void EraseWhere(google::protobuf::RepeatedPtrField<Element>& list, const Matches& matches) {
  list.erase(std::remove_if(list.begin(), list.end(), matches), list.end());
}

Server::State StateOf(const Map& map, const Copy& copy) {
  const auto server = std::ranges::find(map.servers(), copy.server(), &Server::id);
  return server != map.servers().end() ? server->state() : Server::STOPPED;
}

// The primary goes, and so do the copies that it had not brought in sync.
void Promote(Partition& partition, uint64_t successor) {
  auto& copies = *partition.mutable_copies();
  const auto chosen = std::ranges::find(copies, successor, &Copy::id);
  copies.SwapElements(0, static_cast<int>(chosen - copies.begin()));
  copies.erase(chosen);
  EraseWhere(copies, [](const Copy& copy) { return !copy.in_sync(); });
  if (std::ranges::count(copies, Copy::PRIMARY, &Copy::goal) == 0)
    copies[0].set_goal(Copy::PRIMARY);
  partition.set_term(partition.term() + 1);
}

bool PromoteBackupOn(const Map& map, Partition& partition, Server::State state) {
  for (int i = 1; i < partition.copies_size(); ++i) {
    const Copy& backup = partition.copies(i);
    if (!backup.in_sync() || StateOf(map, backup) != state) continue;
    Promote(partition, backup.id());
    return true;
  }
  return false;
}

// With no backup left, the partition begins again from its checkpoint.
void ReplaceLostPrimary(const Map& map, Partition& partition) {
  if (!PromoteBackupOn(map, partition, Server::UP) &&
      !PromoteBackupOn(map, partition, Server::DOWN))
    partition.clear_copies();
}

void Form(Map& map, int partitions) {
  std::vector<Server*> founders;
  size_t expected = 1;
  for (Server& server : *map.mutable_servers()) {
    if (server.founders() == 0 || server.state() != Server::UP) continue;
    founders.push_back(&server);
    expected = std::max<size_t>(expected, server.founders());
  }
  if (founders.size() < expected) return;
  for (Server* founder : founders) founder->set_role(Server::MEMBER);
  if (partitions == 0) partitions = DefaultPartitions(static_cast<int>(founders.size()));
  while (map.partitions_size() < partitions) map.add_partitions();
}

void FailOver(Map& map) {
  for (Partition& partition : *map.mutable_partitions()) {
    if (partition.copies().empty()) continue;
    const Server::State state = StateOf(map, partition.copies(0));
    if (state == Server::DOWN || (state != Server::UP && !map.ended()))
      PromoteBackupOn(map, partition, Server::UP);
  }
}

void ForgetFailures(Partition& partition) {
  partition.clear_failures();
  partition.clear_error();
}

// The copies that have failed say nothing about those that other servers will get.
void NoteChangeOfServers(Map& map) {
  for (Partition& partition : *map.mutable_partitions()) ForgetFailures(partition);
}

// Only the primary's own server takes a backup away. That proves the primary alive, so the backup
// cannot have been the last copy.
void TakeReports(const Map& map, Partition& partition, const BackupReports& reports) {
  for (Copy& copy : *partition.mutable_copies()) {
    const auto failed = reports.failed.find(copy.id());
    if (failed != reports.failed.end() && !failed->second.empty()) {
      partition.set_failures(partition.failures() + 1);
      partition.set_error(failed->second);
    } else if (!copy.in_sync() && reports.caught_up.contains(copy.id())) {
      copy.set_in_sync(true);
      ForgetFailures(partition);
    }
  }
  const Copy primary = partition.copies(0);
  EraseWhere(*partition.mutable_copies(), [&](const Copy& copy) {
    const bool out_of_reach = copy.server() != primary.server() && StateOf(map, copy) != Server::UP;
    const bool unwanted = copy.goal() == Copy::NONE && !copy.in_sync();
    return copy.id() != primary.id() &&
           (out_of_reach || unwanted || reports.failed.contains(copy.id()));
  });
}

// Requires goals that AssignCopies has just set.
void FinishMove(Partition& partition) {
  auto& copies = *partition.mutable_copies();
  if (!std::ranges::all_of(copies,
                           [](const Copy& c) { return c.in_sync() || c.goal() == Copy::NONE; }))
    return;
  const auto successor = std::ranges::find(copies, Copy::PRIMARY, &Copy::goal);
  if (successor != copies.end() && successor != copies.begin()) Promote(partition, successor->id());
  const uint64_t primary = copies[0].id();
  EraseWhere(copies, [&](const Copy& c) { return c.goal() == Copy::NONE && c.id() != primary; });
}

bool HoldsCopy(const Map& map, const Server& server) {
  return std::ranges::any_of(map.partitions(), [&](const Partition& partition) {
    return std::ranges::count(partition.copies(), server.id(), &Copy::server) > 0;
  });
}

absl::Status CheckRemoval(const Map& map, const Server& server) {
  const auto stays = [&](const Server& other) {
    return other.role() == Server::MEMBER && other.state() == Server::UP && &other != &server;
  };
  if (server.role() == Server::MEMBER && std::ranges::none_of(map.servers(), stays))
    return FailedPrecondition(server.address(), " is the last running server; add another first");
  const auto has_only_copy = [&](const Partition& partition) {
    return !partition.copies().empty() && partition.copies(0).server() == server.id();
  };
  if (server.state() == Server::UP || std::ranges::none_of(map.partitions(), has_only_copy))
    return absl::OkStatus();
  return FailedPrecondition(server.address(), " is not running, and has the only copy of some ",
                            "shards; start it again first");
}

}  // namespace

// Twelve divide evenly among 1, 2, 3, 4, 6 or 12 servers.
int DefaultPartitions(int servers) {
  constexpr int kFewest = 12;
  const int each = std::max(3, (kFewest + servers - 1) / servers);
  return servers * std::clamp(kShards / servers, 1, each);
}

void Register(Map& map, const Server& server) {
  const auto has_left = [&](const Server& other) {
    const bool is_gone = other.address() == server.address() || other.state() == Server::DOWN;
    return other.state() == Server::STOPPED || (map.ended() && is_gone);
  };
  if (std::ranges::all_of(map.servers(), has_left)) {
    map.clear_servers();
    map.clear_partitions();
  }
  map.clear_ended();
  auto& servers = *map.mutable_servers();
  const auto earlier = std::ranges::find(servers, server.address(), &Server::address);
  if (earlier == servers.end()) return void(*servers.Add() = server);
  const Server replaced = std::exchange(*earlier, server);
  earlier->set_role(replaced.role());
  NoteChangeOfServers(map);
  for (Partition& partition : *map.mutable_partitions()) {
    if (!partition.copies().empty() && partition.copies(0).server() == replaced.id())
      ReplaceLostPrimary(map, partition);
    EraseWhere(*partition.mutable_copies(),
               [&](const Copy& copy) { return copy.server() == replaced.id(); });
  }
}

absl::Status Resize(Map& map, const v1::Resize& resize) {
  if (map.partitions().empty())
    return FailedPrecondition("the cluster has not formed yet; start its job first");
  auto& servers = *map.mutable_servers();
  const auto server = std::ranges::find(servers, resize.server(), &Server::id);
  if (server == servers.end())
    return resize.remove() ? absl::OkStatus() : NotFound("that server has left the cluster");
  if (resize.remove()) {
    RETURN_IF_ERROR(CheckRemoval(map, *server));
    if (server->role() != Server::LEAVING) NoteChangeOfServers(map);
    server->set_role(Server::LEAVING);
    return absl::OkStatus();
  }
  if (server->role() == Server::MEMBER) return absl::OkStatus();
  if (server->state() != Server::UP)
    return FailedPrecondition("the other servers cannot reach ", server->address());
  if (std::ranges::count(servers, Server::MEMBER, &Server::role) >= map.partitions_size()) {
    return FailedPrecondition("the cluster has as many servers as partitions, which is ",
                              map.partitions_size(), "; for more, restart the job from a ",
                              "checkpoint with a higher --partitions");
  }
  NoteChangeOfServers(map);
  server->set_role(Server::MEMBER);
  return absl::OkStatus();
}

void Plan(Map& map, uint64_t self, const BackupReports& reports, int partitions) {
  if (map.partitions().empty()) Form(map, partitions);
  FailOver(map);
  const auto is_own = [self](const Partition& partition) {
    return !partition.copies().empty() && partition.copies(0).server() == self;
  };
  for (Partition& partition : *map.mutable_partitions()) {
    if (is_own(partition) && reports.lost.contains(partition.copies(0).id()))
      ReplaceLostPrimary(map, partition);
    if (is_own(partition)) TakeReports(map, partition, reports);
  }
  if (map.ended()) return;
  AssignCopies(map);
  for (Partition& partition : *map.mutable_partitions()) {
    if (is_own(partition) && StateOf(map, partition.copies(0)) == Server::UP) FinishMove(partition);
  }
  EraseWhere(*map.mutable_servers(), [&](const Server& server) {
    if (server.role() != Server::LEAVING || HoldsCopy(map, server)) return false;
    map.add_removed(server.address());
    return true;
  });
  constexpr int kRemovalsKept = 32;
  map.mutable_removed()->DeleteSubrange(0, std::max(0, map.removed_size() - kRemovalsKept));
}

}  // namespace sluice::planner
