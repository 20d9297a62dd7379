#include "client/call/cluster_follower.h"

#include <map>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

ClusterFollower::ClusterFollower(const ClientOptions& options, Dialer& dialer, Timer& timer)
    : options_(options),
      watch_({.seeds = options.servers, .on_map = [this](const MapPtr&) { Redirect(); }}, dialer,
             timer) {
  watch_.Start();
}

absl::StatusOr<MapPtr> ClusterFollower::AwaitPartitions(Deadline deadline) {
  MapPtr map = watch_.Await([](const auto& one) { return !one.partitions().empty(); }, deadline);
  if (!map->partitions().empty()) return map;
  RETURN_IF_ERROR(CheckOneCluster());
  std::string cause = Cat("it begins with the servers that a client lists, at least ",
                          map->backups() + 1, ", or with as many as their --server-count");
  for (const std::string& seed : options_.servers) {
    if (watch_.ClusterOfSeed(seed) == 0) cause = Cat("no server of it answers at ", seed);
  }
  return Unavailable("the cluster did not form in ", FormatSeconds(options_.timeout), ": ", cause);
}

absl::Status ClusterFollower::CheckOneCluster() const {
  std::map<uint64_t, std::string> seeds;
  for (const std::string& seed : options_.servers) seeds.emplace(watch_.ClusterOfSeed(seed), seed);
  seeds.erase(0);
  if (seeds.size() < 2) return absl::OkStatus();
  return FailedPrecondition("servers ", seeds.begin()->second, " and ", seeds.rbegin()->second,
                            " are in different clusters; a job's servers have one --cluster");
}

void ClusterFollower::Direct(Sessions sessions) {
  {
    MutexLock lock(mutex_);
    sessions_ = sessions;
  }
  Redirect();
}

void ClusterFollower::Redirect() {
  MutexLock lock(mutex_);
  const MapPtr map = watch_.map();
  // If the cluster has formed anew with another number, its servers turn the sessions away.
  for (int i = 0; i < std::ssize(sessions_) && !map->partitions().empty(); ++i)
    sessions_[i]->Redirect(AddressOfPrimary(*map, i % map->partitions_size()));
}

}  // namespace sluice
