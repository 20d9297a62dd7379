#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "core/memory/memory_budget.h"
#include "proto/sluice.pb.h"
#include "transport/channel/channel.h"
#include "transport/channel/socket_door.h"
#include "transport/lane.h"

// How the two ends of a bulk lane agree on the kind of its data channel. The client's Hello says
// what it could use, the server's Welcome offers some of those, and the client's next frame says
// which it could open. There are two offers, shared memory and a socket:
//
//                       The lane stays          A socket replaces the lane
//   No shared memory    GrpcChannel             TcpChannel
//   Shared memory       SharedMemoryChannel     SharedMemorySocketChannel
namespace sluice {

struct ChannelOptions {
  size_t chunk_bytes = 0;
  bool shared_memory = false;

  // A client allows a socket by setting `sockets`, and a server by setting `door`. Both then need
  // the timer. All three must outlive the lane's callbacks.
  SocketThreads* sockets = nullptr;
  SocketDoor* door = nullptr;
  Timer* timer = nullptr;
  // How long a server lets a socket be silent.
  absl::Duration patience = absl::InfiniteDuration();
  // A server's channel keeps this for as long as it exists.
  std::shared_ptr<void> memory;
};

// Gets a channel that is not started yet, or the reason why the lane has ended. It runs once, on
// the event loop.
using OnChannel = std::function<void(absl::StatusOr<std::shared_ptr<Channel>>)>;

// The client, first: makes `hello` that of a bulk lane.
void RequestChannel(const ChannelOptions& options, v1::Hello& hello);

// The server, after reading that Hello. Memory that the channel holds is charged to `budget`,
// and its size is returned.
size_t OfferChannel(const std::shared_ptr<ServerLane>& lane, const v1::Hello& hello,
                    const ChannelOptions& options, const MemoryBudget& budget, OnChannel done);

// The client, after reading the Welcome.
void AcceptChannel(const std::shared_ptr<ClientLane>& lane, const v1::Welcome& welcome,
                   const ChannelOptions& options, OnChannel done);

}  // namespace sluice
