#pragma once

#include <memory>
#include <utility>

#include "transport/channel/grpc_channel.h"

namespace sluice {

// The first lane of a link. It carries every frame that is not a chunk: heads, small payloads,
// seals and heartbeats. It is a data channel too, so that chunks can flow before any other is open.
class ControlLane final : public GrpcChannel {
 public:
  class FrameListener {
   public:
    virtual ~FrameListener() = default;
    virtual absl::StatusOr<ParsedFrame> Parse(const grpc::ByteBuffer& bytes) = 0;
    // Gets the lane's frames in order. An error breaks the lane.
    virtual absl::Status OnFrame(ControlLane& lane, ParsedFrame& parsed) = 0;
  };

  // `frames` must be kept alive by the listener that Start is given.
  ControlLane(std::shared_ptr<Lane> lane, size_t chunk_bytes, FrameListener& frames)
      : GrpcChannel(std::move(lane), chunk_bytes), frames_(frames) {}

  using LaneChannel::TryReserveFrame;
  using LaneChannel::WriteFrame;

 private:
  absl::StatusOr<ParsedFrame> Parse(const grpc::ByteBuffer& bytes) override {
    return frames_.Parse(bytes);
  }
  absl::Status OnFrame(ParsedFrame& parsed) override { return frames_.OnFrame(*this, parsed); }

  FrameListener& frames_;
};

}  // namespace sluice
