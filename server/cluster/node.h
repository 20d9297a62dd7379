#pragma once

#include <memory>
#include <vector>

#include "server/cluster/local_copies.h"
#include "server/cluster/map_keeper.h"
#include "server/rpc/link_table.h"
#include "server/rpc/server_role.h"

namespace sluice {

// Refuses options that make no cluster, and those that need one without it.
absl::Status CheckClusterOptions(const ServerOptions& options);

// A server as one of a cluster. It joins the parts: the ClusterWatch hears of maps, the MapKeeper
// proposes new ones, and the LocalCopies follow them. Thread-safe.
class ClusterNode final : public ServerRole, public ClusterService {
 public:
  // `lobby` is the engine that holds nothing, and has the links that are for no partition.
  static absl::StatusOr<std::unique_ptr<ClusterNode>> Create(
      const ServerOptions& options, std::shared_ptr<ServerResources> resources, Engine& lobby,
      LinkTable& links);
  ClusterNode(const ServerOptions& options, std::shared_ptr<ServerResources> resources,
              Engine& lobby, LinkTable& links, std::unique_ptr<Arbiter> arbiter,
              std::unique_ptr<Dialer> for_watch, std::unique_ptr<Dialer> for_backups);
  ~ClusterNode() override;

  absl::Status Join(int port) override;
  // A server that has been taken off the map has ended too.
  bool WaitForJob(Deadline deadline) override;
  absl::Status job_failure() const override;
  v1::ServerStatus Status() const override;
  // Nothing is handed over once the job has ended.
  std::vector<std::shared_ptr<Engine>> HandOver(Deadline deadline) override;
  void HangUpWhereBackupsWait() override;
  std::vector<std::shared_ptr<Engine>> FinishTakeovers() override;
  void Leave() override;

  absl::StatusOr<std::shared_ptr<Engine>> FindPrimary(const Caller& caller) override;
  absl::StatusOr<std::shared_ptr<FeedHandler>> AcceptFeed(const v1::Feed& feed,
                                                          v1::Welcome& welcome) override;
  int partitions() const override { return watch_.map()->partitions_size(); }
  void Greet(const Caller& caller, const v1::Hello& hello, v1::Welcome& welcome) override;
  void Heard(uint64_t server) override { failures_.NoteHeard(server); }
  Reply Serve(const Caller& caller, const v1::Request& request) override;

 private:
  void OnMap(const MapPtr& map);
  void Wake();
  void Tick();
  void WarnIfNoMemberRuns() const;
  bool HasEnded() const;
  // Its clients get no answer, not even a refusal, and so send their calls to the next primary.
  void HangUp(Engine& engine);
  // Returns whether the map shows it by the deadline.
  bool Announce(MapServer::State state, bool job_ended, Deadline deadline);
  // Returns the primaries, once those of the present map have come and gone.
  std::vector<std::shared_ptr<Engine>> AwaitSettled(Deadline deadline) const;

  const ServerOptions& options_;
  Engine& lobby_;
  LinkTable& links_;
  std::atomic<bool> joined_ = false;
  bool owes_handover_ = false;
  std::atomic<bool> wake_is_due_ = false;
  // Belongs to OnMap.
  MapPtr logged_ = std::make_shared<v1::ClusterMap>();

  ClusterContext context_;
  // Apart from that for backups, so that no transfer delays a heartbeat.
  std::unique_ptr<Dialer> watch_dialer_;
  ClusterWatch watch_;
  FailureView failures_;
  LocalCopies copies_;
  MapKeeper keeper_;
  // Runs Tick, which may take longer than a heartbeat should wait.
  Timer reconciler_;
};

}  // namespace sluice
