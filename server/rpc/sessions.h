#pragma once

#include <map>
#include <memory>

#include "server/engine.h"
#include "server/rpc/access.h"
#include "server/rpc/cluster_service.h"
#include "server/rpc/evictor.h"
#include "server/rpc/trace_relay.h"
#include "transport/channel/socket_door.h"
#include "transport/link.h"
#include "transport/messages/version.h"

namespace sluice {

// The sluice.v1 service. It groups the lanes that clients open into one link for each client, and
// passes requests and replies between the links and the engine. Thread-safe: a reply may come from
// any thread. Its lock is never held while it calls a link or the engine.
class Sessions {
 public:
  // `version` is what the server tells its clients.
  explicit Sessions(Engine& engine, Version version = Version::Current())
      : engine_(engine),
        version_(std::move(version)),
        evictor_(Evictor::For(engine.budget())),
        traces_(engine.telemetry().trace()) {}

  // Reclaims memory for the engine's budget. Other services keep their accounts in it too.
  Evictor& evictor() { return *evictor_; }

  // From now on, offers sockets to the clients' bulk lanes. Call it before the first Accept.
  void OfferSockets(SocketDoor& door, absl::Duration patience) {
    door_ = &door;
    patience_with_sockets_ = patience;
  }

  // From now on, a link is for what `cluster` gives it, and the engine only has those that are for
  // no partition. Call it before the first Accept.
  void ServeCluster(ClusterService& cluster) { cluster_ = &cluster; }
  // To those who watch the cluster.
  void SendMap(const v1::ClusterMap& map);
  void CloseLinksOf(const Engine& engine);

  // Reads the Hello of a new lane, whose token has been checked, and serves the lane.
  void Accept(const std::shared_ptr<ServerLane>& lane, Access access);

  // From now until the engine's timer stops, closes the links that are silent for the heartbeat
  // timeout, and sees to it that `loop` has a thread free to read heartbeats. Call Drain before
  // destroying the loop.
  void WatchHeartbeats(EventLoop& loop);
  // Asks clients to hang up once their calls are done, waits for that, and closes what is left.
  void Drain(Deadline deadline);

 private:
  class LinkHandler;
  class FeedOfLink;

  struct OpenLink {
    Caller caller;
    size_t chunk_bytes = 0;
    std::shared_ptr<Link> link;
    std::string address;
    std::shared_ptr<MemoryAccount> account;
    // Null for a feed. Only compared.
    const Engine* engine = nullptr;
    int trainers = 0;
    bool watches = false;
  };

  absl::Status OnHello(const std::shared_ptr<ServerLane>& lane, Access access);
  // For a link that is for no partition of a cluster, it takes the caller's rank away.
  absl::StatusOr<std::shared_ptr<Engine>> FindEngine(Caller& caller, const v1::Hello& hello);
  absl::Status StartLink(const std::shared_ptr<ServerLane>& lane, Caller caller,
                         const v1::Hello& hello);
  absl::Status StartFeed(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                         const v1::Hello& hello);
  std::shared_ptr<MemoryAccount> NewAccount(ServerLane& lane);
  // Lists the link in place of the client's earlier one, and starts it. Others may queue frames
  // from `after_welcome` on.
  void Open(const std::shared_ptr<ServerLane>& lane, const OpenLink& link, v1::Welcome welcome,
            const std::function<void()>& after_welcome = nullptr);
  absl::Status AddChannel(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                          const v1::Hello& hello);
  // `due` is when it was meant to run.
  void CheckHeartbeats(EventLoop& loop, Deadline due);
  void Remove(const Caller& caller);
  std::vector<std::shared_ptr<Link>> Links(
      const std::function<bool(const OpenLink&)>& matches = nullptr);
  Reply Trace(const Caller& caller, const v1::Trace& request);
  void AddLinks(v1::ServerStatus& status);

  Engine& engine_;
  const Version version_;
  const std::shared_ptr<Evictor> evictor_;
  TraceRelay traces_;
  ClusterService* cluster_ = nullptr;
  SocketDoor* door_ = nullptr;
  absl::Duration patience_with_sockets_;
  std::atomic<uint64_t> last_client_ = 0;  // Who sent the newest request.

  Mutex mutex_;
  CondVar closed_;
  std::map<uint64_t, OpenLink> open_ ABSL_GUARDED_BY(mutex_);  // By client.
};

}  // namespace sluice
