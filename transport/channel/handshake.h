#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "core/memory/memory_budget.h"
#include "proto/sluice.pb.h"
#include "transport/channel/channel.h"

// How the two ends of a bulk lane agree on the kind of its data channel. The client's Hello says
// what it could use, the server's Welcome offers one of those, and the client's next frame says
// whether it could open that. Whatever is not offered, or not opened, leaves a GrpcChannel.
namespace sluice {

class Lane;

struct ChannelOptions {
  size_t chunk_bytes = 0;
  // Whether this end allows a SharedMemoryChannel.
  bool shared_memory = false;
};

// Gets a channel that is not started yet, or the reason why the lane has ended. It runs once, on
// the event loop.
using OnChannel = std::function<void(absl::StatusOr<std::shared_ptr<Channel>>)>;

// The client, first: makes `hello` that of a bulk lane.
void RequestChannel(const ChannelOptions& options, v1::Hello& hello);

// The server, after reading that Hello. Memory that the channel holds is charged to `budget`,
// and its size is returned.
size_t OfferChannel(const std::shared_ptr<Lane>& lane, const v1::Hello& hello,
                    const ChannelOptions& options, const MemoryBudget& budget, OnChannel done);

// The client, after reading the Welcome.
void AcceptChannel(const std::shared_ptr<Lane>& lane, const v1::Welcome& welcome,
                   const ChannelOptions& options, OnChannel done);

}  // namespace sluice
