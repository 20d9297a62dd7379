#pragma once

#include <functional>
#include <memory>

#include "server/rpc/access.h"
#include "server/rpc/client_link.h"

namespace sluice {

// The sluice.v1 service. It reads the Hello of each lane that a client opens, and starts a link
// with it or adds it to one. Thread-safe.
class Sessions {
 public:
  // `version` is what the server tells its clients.
  explicit Sessions(Engine& engine, Version version = Version::Current())
      : engine_(engine),
        evictor_(Evictor::For(engine.budget())),
        shared_{std::move(version), engine.telemetry()} {}

  LinkTable& links() { return shared_.links; }
  // Reclaims memory for the engine's budget. Other services keep their accounts in it too.
  Evictor& evictor() { return *evictor_; }

  // From now on, offers sockets to the clients' bulk lanes. Call it before the first Accept.
  void OfferSockets(SocketDoor& door, absl::Duration patience) {
    shared_.door = &door;
    patience_with_sockets_ = patience;
  }

  // From now on, a link is for what `cluster` gives it, and the engine only has those that are for
  // no partition. Call it before the first Accept.
  void ServeCluster(ClusterService& cluster) { cluster_ = &cluster; }

  // Reads the Hello of a new lane, whose token has been checked, and serves the lane.
  void Accept(const std::shared_ptr<ServerLane>& lane, Access access);

  // From now until the engine's timer stops, closes the links that are silent for the heartbeat
  // timeout, and sees to it that `loop` has a thread free to read heartbeats. Call Drain before
  // destroying the loop.
  void WatchHeartbeats(EventLoop& loop);
  // As LinkTable::Drain.
  void Drain(Deadline deadline);

 private:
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

  Engine& engine_;
  const std::shared_ptr<Evictor> evictor_;
  ClientLink::Shared shared_;
  ClusterService* cluster_ = nullptr;
  absl::Duration patience_with_sockets_;
};

}  // namespace sluice
