#pragma once

#include <memory>

#include "transport/channel/channel.h"
#include "transport/event_loop.h"

namespace sluice::test {

struct ChannelEnds {
  std::shared_ptr<Channel> client;
  std::shared_ptr<Channel> server;
};

inline constexpr int kMemoryChannelWindow = 3;

// A data channel that has no lane and no frames: one end hands its chunks to the other. It holds
// Link to the Channel interface, as a channel with a socket of its own would.
ChannelEnds NewMemoryChannel(EventLoop& client_loop, EventLoop& server_loop);

}  // namespace sluice::test
