#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"
#include "sluice/options.h"
#include "transport/event_loop.h"
#include "transport/socket_threads.h"
#include "transport/watched_peers.h"

namespace sluice {

class Channel;
class ClientLane;

// Opens a client's lanes to its servers, and owns the threads that serve them. Thread-safe.
class Dialer {
 public:
  // Makes a lane to `address` that is not started yet, and whose events go to the dialer's queue.
  // Unless `peer` is empty, it is the numeric address to connect to.
  using NewLane = std::function<std::shared_ptr<ClientLane>(
      EventLoop& loop, const std::string& address, const std::string& peer)>;
  using Done = std::function<void(const std::shared_ptr<ClientLane>&, absl::StatusOr<v1::Welcome>)>;

  Dialer(std::unique_ptr<EventQueue> queue, NewLane new_lane);
  // Waits until every lane is destroyed. The sockets' callbacks hold lanes, so they end first.
  ~Dialer() { sockets_.Stop(); }

  // Opens a lane, sends `hello` and reads the Welcome. `done` runs once, on the event loop. Cancel
  // the returned lane to give up.
  std::shared_ptr<Lane> Dial(const std::string& address, v1::Hello hello, Done done);

  // For a dialer beside the one that watches a cluster. Call it before the first Dial.
  void UsePeersOf(const Dialer& watching) { peers_ = watching.peers_; }

  EventLoop& loop() { return loop_; }

  SocketThreads& sockets() { return sockets_; }

  // Starts more threads for a new data channel, while there are cores for them.
  void AddThreadsFor(const Channel& channel);

 private:
  const NewLane new_lane_;
  std::shared_ptr<WatchedPeers> peers_ = std::make_shared<WatchedPeers>();
  std::atomic<int> lane_channels_ = 0;
  std::atomic<int> socket_channels_ = 0;
  const std::unique_ptr<EventQueue> queue_;
  // The lanes' callbacks use it for as long as the loop runs.
  SocketThreads sockets_;
  EventLoop loop_;
};

// A dialer whose lanes are gRPC streams, each on a socket of its own.
absl::StatusOr<std::unique_ptr<Dialer>> NewGrpcDialer(const Credentials& credentials);

}  // namespace sluice
