#include <algorithm>
#include <iostream>

#include "absl/time/clock.h"
#include "cluster/planner.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/cluster_contact.h"
#include "cmd/sluice/status_report.h"
#include "cmd/sluice/subcommand.h"
#include "core/text.h"
#include "core/thread/clock.h"
#include "transport/messages/cluster_map.h"

namespace sluice {
namespace {

// The servers go on trying after that many.
constexpr uint32_t kFailuresToReport = 3;

class ResizeCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    options_.timeout = absl::Seconds(10);
    flags.Add("--add", &add_, "A running server that is to take its share").Takes("HOST:PORT");
    flags.Add("--remove", &remove_, "A server that is to give its shards away, and exit")
        .Takes("HOST:PORT");
    flags.Add("--wait", &wait_, "Return only when the shards have moved");
    AddClientFlags(flags, &options_);
  }

  absl::Status Run(FlagSet&) override {
    if (add_.empty() && remove_.empty())
      return InvalidArgument("name a server with --add HOST:PORT or --remove HOST:PORT");
    const bool asks_the_removed = options_.servers.empty() && add_.empty();
    if (options_.servers.empty()) options_.servers = asks_the_removed ? remove_ : add_;
    ClusterContact cluster(options_);
    const absl::Status reached = cluster.Status().status();
    if (asks_the_removed && IsDown(reached)) {
      return {reached.code(), Cat(reached.message(), "; to remove a server that is not running, ",
                                  "name a running one with --servers")};
    }
    RETURN_IF_ERROR(reached);
    std::vector<Change> changes;
    for (const bool removes : {false, true}) {
      for (const std::string& address : removes ? remove_ : add_) {
        ASSIGN_OR_RETURN(const std::optional<MapServer> server,
                         Identify(cluster, address, removes));
        if (server) changes.push_back({server->address(), removes});
      }
    }
    if (changes.size() > 1) RETURN_IF_ERROR(CheckTogether(cluster, changes));
    for (const Change& change : changes) RETURN_IF_ERROR(Ask(cluster, change));
    RETURN_IF_ERROR(WarnIfBackupsGo(cluster));
    return wait_ ? AwaitMoves(cluster, changes) : absl::OkStatus();
  }

 private:
  struct Change {
    bool operator==(const Change&) const = default;

    // As on the map. It outlasts a restart of the server, which the id does not.
    std::string address;
    bool removes = false;
  };

  static const MapServer* FindAddress(const v1::ClusterMap& map, const std::string& address) {
    const auto found = std::ranges::find(map.servers(), address, &MapServer::address);
    return found != map.servers().end() ? &*found : nullptr;
  }

  // Whether a server that is to go is still there, or one that was added is down.
  static bool IsPending(const v1::ClusterMap& map, const Change& change) {
    const MapServer* server = FindAddress(map, change.address);
    return server != nullptr && (change.removes ? server->role() == MapServer::LEAVING
                                                : server->state() == MapServer::DOWN);
  }

  // The map may know the server by another name, and one that is to be removed may be gone.
  absl::StatusOr<std::optional<MapServer>> Identify(ClusterContact& cluster,
                                                    const std::string& address,
                                                    bool removes) const {
    ASSIGN_OR_RETURN(const v1::ServerStatus::Cluster job, cluster.Status());
    if (const MapServer* listed = FindAddress(job.map(), address)) return *listed;
    if (removes && std::ranges::count(job.map().removed(), address) > 0) return std::nullopt;
    ClientOptions alone = options_;
    alone.servers = {address};
    if (removes) alone.timeout = std::min(alone.timeout, absl::Seconds(2));
    const auto own = ClusterContact(alone).Status();
    if (removes && IsDown(own.status())) {
      return NotFound("the cluster has no server ", address, ", and none answers there; ",
                      "`sluice status` lists those that it has");
    }
    RETURN_IF_ERROR(own.status());
    const MapServer* server = FindServer(own->map(), own->server_id());
    if (own->map().id() != job.map().id()) {
      return FailedPrecondition("server ", address, " is in another cluster than ",
                                options_.servers[0], "; start it with the job's --cluster");
    }
    return server != nullptr ? std::optional(*server) : std::nullopt;
  }

  // The servers take one change at a time, and would refuse a later one only after the others.
  static absl::Status CheckTogether(ClusterContact& cluster, const std::vector<Change>& changes) {
    ASSIGN_OR_RETURN(const v1::ServerStatus::Cluster job, cluster.Status());
    v1::ClusterMap trial = job.map();
    for (const Change& change : changes) {
      if (std::ranges::count(changes, Change{change.address, !change.removes}) > 0)
        return InvalidArgument(change.address, " cannot be both added and removed");
      const MapServer* server = FindAddress(trial, change.address);
      // One that has only just started may not be on this map yet.
      if (server == nullptr && !change.removes) return absl::OkStatus();
      if (server == nullptr) continue;
      const absl::Status status = planner::Resize(trial, RequestFor(change, *server).resize());
      if (!status.ok()) return {status.code(), Cat(status.message(), "; nothing was changed")};
    }
    return absl::OkStatus();
  }

  static v1::Request RequestFor(const Change& change, const MapServer& server) {
    v1::Request request;
    request.mutable_resize()->set_server(server.id());
    request.mutable_resize()->set_remove(change.removes);
    return request;
  }

  absl::Status Ask(ClusterContact& cluster, const Change& change) const {
    const Deadline deadline = After(options_.timeout);
    for (v1::Request request = ClusterContact::StatusRequest();;
         absl::SleepFor(ClusterContact::kAskEvery)) {
      ASSIGN_OR_RETURN(const v1::ServerStatus::Cluster job, cluster.Ask(request));
      const MapServer* server = FindAddress(job.map(), change.address);
      if (server == nullptr
              ? change.removes
              : server->role() == (change.removes ? MapServer::LEAVING : MapServer::MEMBER))
        return absl::OkStatus();
      if (Clock::now() >= deadline) {
        return Unavailable("the cluster has not taken the change of ", change.address, " in ",
                           FormatSeconds(options_.timeout), ", though it still may",
                           job.arbiter_error().empty() ? "" : ": ", job.arbiter_error());
      }
      if (server != nullptr) request = RequestFor(change, *server);
    }
  }

  static absl::Status WarnIfBackupsGo(ClusterContact& cluster) {
    ASSIGN_OR_RETURN(const v1::ServerStatus::Cluster job, cluster.Status());
    const auto members =
        std::ranges::count(job.map().servers(), MapServer::MEMBER, &MapServer::role);
    if (members <= job.map().backups())
      std::cerr << "one server is left, so no shard has a backup until you add another\n";
    return absl::OkStatus();
  }

  absl::Status AwaitMoves(ClusterContact& cluster, const std::vector<Change>& changes) const {
    std::optional<int> told;
    for (Clock::time_point able = Clock::now();; absl::SleepFor(ClusterContact::kAskEvery)) {
      ASSIGN_OR_RETURN(const v1::ServerStatus::Cluster job, cluster.Status());
      const v1::ClusterMap& map = job.map();
      const auto is_pending = [&](const Change& change) { return IsPending(map, change); };
      const int moves = Summarize(map).moves;
      if (moves == 0 && std::ranges::none_of(changes, is_pending)) {
        std::cout << ClusterText(job);
        return absl::OkStatus();
      }
      if (std::exchange(told, moves) != moves)
        std::cout << "partitions still to move: " << moves << std::endl;
      const absl::Status obstacle = FindObstacle(job, changes);
      if (obstacle.ok()) able = Clock::now();
      if (Since(able) > options_.timeout || absl::IsFailedPrecondition(obstacle))
        return {obstacle.code(), Cat(obstacle.message(), "; the servers go on trying")};
    }
  }

  static absl::Status FindObstacle(const v1::ServerStatus::Cluster& job,
                                   const std::vector<Change>& changes) {
    for (const MapPartition& partition : job.map().partitions()) {
      if (IsMoving(partition) && partition.failures() >= kFailuresToReport)
        return FailedPrecondition("a partition cannot be copied: ", partition.error());
    }
    if (!job.arbiter_error().empty()) return Unavailable(job.arbiter_error());
    for (const Change& change : changes) {
      if (!change.removes && IsPending(job.map(), change))
        return Unavailable("the other servers cannot reach ", change.address);
    }
    if (Summarize(job.map()).unserved == 0) return absl::OkStatus();
    return Unavailable("a server that has the only copy of some shards is not running");
  }

  ClientOptions options_;
  std::vector<std::string> add_;
  std::vector<std::string> remove_;
  bool wait_ = true;
};

const Subcommand<ResizeCommand> kResize("resize", "Add a server to a running job, or drain one");

}  // namespace
}  // namespace sluice
