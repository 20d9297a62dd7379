#include "cluster/placement.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

namespace sluice::planner {
namespace {

using MapOfCluster = v1::ClusterMap;
using Goal = MapOfCluster::Copy::Goal;

// Where one partition is to be. Servers count among the running members, and -1 is none yet.
struct Target {
  MapOfCluster::Partition* partition;
  int primary = -1;
  int backup = -1;
};

class Assignment {
 public:
  explicit Assignment(MapOfCluster& map);

  void Run();

 private:
  using Role = int Target::*;

  int ServerWithGoal(const MapOfCluster::Partition& partition, Goal goal) const;
  // Whether that server has a copy that could take the role as it is.
  bool HasCopy(const Target& target, Role role, int server) const;
  std::vector<int> Loads(Role role) const;
  void Assign(Target& target, Role role, int server);
  void FillVacancies(Role role);
  // Takes one from a server, and gives one to another that has at most `fewer`, by changing only
  // where copies that are still to be made go. Returns whether it could.
  bool Reroute(Role role, int from, int fewer, std::vector<bool>& visited);
  // Moves one from a server to another that has at least two fewer. Returns whether it did.
  bool Level(Role role);
  void SetGoals(const Target& target);

  MapOfCluster& map_;
  std::vector<uint64_t> members_;
  std::vector<Target> targets_;
};

Assignment::Assignment(MapOfCluster& map) : map_(map) {
  std::map<uint64_t, bool> is_up;
  for (const MapOfCluster::Server& server : map.servers()) {
    is_up[server.id()] = server.state() == MapOfCluster::Server::UP;
    if (is_up[server.id()] && server.role() == MapOfCluster::Server::MEMBER)
      members_.push_back(server.id());
  }
  for (MapOfCluster::Partition& partition : *map.mutable_partitions()) {
    // No copy can be made of a primary that is out of reach.
    if (!partition.copies().empty() && !is_up[partition.copies(0).server()]) continue;
    Target& target = targets_.emplace_back(Target{&partition});
    if (map.backups() > 0) target.backup = ServerWithGoal(partition, MapOfCluster::Copy::BACKUP);
    Assign(target, &Target::primary, ServerWithGoal(partition, MapOfCluster::Copy::PRIMARY));
  }
}

int Assignment::ServerWithGoal(const MapOfCluster::Partition& partition, Goal goal) const {
  for (const MapOfCluster::Copy& copy : partition.copies()) {
    const auto member = std::ranges::find(members_, copy.server());
    if (copy.goal() == goal && member != members_.end())
      return static_cast<int>(member - members_.begin());
  }
  return -1;
}

bool Assignment::HasCopy(const Target& target, Role role, int server) const {
  // A primary never becomes a backup.
  for (int i = role == &Target::backup ? 1 : 0; i < target.partition->copies_size(); ++i) {
    const MapOfCluster::Copy& copy = target.partition->copies(i);
    if (copy.server() == members_[server] && copy.in_sync()) return true;
  }
  return false;
}

std::vector<int> Assignment::Loads(Role role) const {
  std::vector<int> loads(members_.size());
  for (const Target& target : targets_) {
    if (target.*role >= 0) ++loads[target.*role];
  }
  return loads;
}

void Assignment::Assign(Target& target, Role role, int server) {
  target.*role = server;
  if (target.backup == target.primary) target.backup = -1;
}

void Assignment::FillVacancies(Role role) {
  for (Target& target : targets_) {
    if (target.*role >= 0) continue;
    const std::vector<int> loads = Loads(role);
    // A server's backups are spread, so that its load is too when it fails.
    std::vector<int> shared(members_.size());
    for (const Target& other : targets_) {
      if (other.primary == target.primary && other.backup >= 0) ++shared[other.backup];
    }
    std::optional<std::tuple<bool, int, bool, int, int>> best;
    for (int server = 0; server < std::ssize(members_); ++server) {
      if (server == target.primary) continue;
      const std::tuple choice = {server == target.backup, loads[server],
                                 !HasCopy(target, role, server), shared[server], server};
      best = std::min(best.value_or(choice), choice);
    }
    if (best) Assign(target, role, std::get<4>(*best));
  }
}

bool Assignment::Reroute(Role role, int from, int fewer, std::vector<bool>& visited) {
  visited[from] = true;
  const std::vector<int> loads = Loads(role);
  for (Target& target : targets_) {
    if (target.*role != from || HasCopy(target, role, from)) continue;
    for (int to = 0; to < std::ssize(members_); ++to) {
      if (visited[to] || to == target.primary || to == target.backup) continue;
      if (loads[to] > fewer && !Reroute(role, to, fewer, visited)) continue;
      Assign(target, role, to);
      return true;
    }
  }
  return false;
}

bool Assignment::Level(Role role) {
  const std::vector<int> loads = Loads(role);
  std::optional<std::tuple<int, bool, bool, int, size_t, int>> best;
  for (size_t i = 0; i < targets_.size(); ++i) {
    const Target& target = targets_[i];
    const int from = target.*role;
    for (int to = 0; from >= 0 && to < std::ssize(members_); ++to) {
      if (loads[from] < loads[to] + 2 || to == target.primary) continue;
      // A copy that is still to be made may as well be made elsewhere.
      const int cost =
          HasCopy(target, role, from) - (to != target.backup && HasCopy(target, role, to));
      const std::tuple choice = {
          loads[to] - loads[from], to == target.backup, cost > 0, cost, i, to};
      best = std::min(best.value_or(choice), choice);
    }
  }
  if (!best) return false;
  Target& moved = targets_[std::get<4>(*best)];
  std::vector<bool> visited(members_.size());
  const bool takes_a_copy = std::get<1>(*best) || std::get<2>(*best);
  if (!takes_a_copy || !Reroute(role, moved.*role, loads[moved.*role] - 2, visited))
    Assign(moved, role, std::get<5>(*best));
  return true;
}

void Assignment::SetGoals(const Target& target) {
  MapOfCluster::Partition& partition = *target.partition;
  const bool begins = partition.copies().empty();
  for (MapOfCluster::Copy& copy : *partition.mutable_copies())
    copy.set_goal(MapOfCluster::Copy::NONE);
  const auto set_goal = [&](int server, Goal goal, int first_candidate) {
    auto& copies = *partition.mutable_copies();
    const auto found = std::ranges::find(copies.begin() + first_candidate, copies.end(),
                                         members_[server], &MapOfCluster::Copy::server);
    if (found != copies.end()) return found->set_goal(goal);
    MapOfCluster::Copy& added = *copies.Add();
    map_.set_last_copy(map_.last_copy() + 1);
    added.set_id(map_.last_copy());
    added.set_server(members_[server]);
    added.set_goal(goal);
  };
  set_goal(target.primary, MapOfCluster::Copy::PRIMARY, 0);
  if (target.backup >= 0) set_goal(target.backup, MapOfCluster::Copy::BACKUP, 1);
  if (!begins) return;
  partition.mutable_copies(0)->set_in_sync(true);
  partition.set_origin(partition.copies(0).id());
  partition.set_term(partition.term() + 1);
}

void Assignment::Run() {
  if (members_.empty()) return;
  for (const Role role : {&Target::primary, &Target::backup}) {
    if (role == &Target::backup && map_.backups() == 0) break;
    FillVacancies(role);
    while (Level(role)) {
    }
  }
  for (const Target& target : targets_) SetGoals(target);
}

}  // namespace

void AssignCopies(v1::ClusterMap& map) { Assignment(map).Run(); }

}  // namespace sluice::planner
