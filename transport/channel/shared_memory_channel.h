#pragma once

#include <memory>

#include "transport/channel/lane_channel.h"
#include "transport/channel/shared_segment.h"
#include "transport/channel/socket_channel.h"

namespace sluice {

inline constexpr std::string_view kSharedMemoryKind = "shared memory";

// A data channel between two processes of one host. The sender copies each chunk into the next slot
// of a shared segment, and the lane carries only the frame that announces it. The window is the
// number of slots, so a slot is written again only after the receiver has copied it out.
class SharedMemoryChannel final : public LaneChannel {
 public:
  SharedMemoryChannel(std::shared_ptr<Lane> lane, std::unique_ptr<SharedSegment> segment)
      : LaneChannel(std::move(lane), LaneWindow::Fixed(SharedSegment::kSlots), /*credit_batch=*/1),
        segment_(std::move(segment)) {}

  std::string_view kind() const override { return kSharedMemoryKind; }

 private:
  absl::StatusOr<grpc::ByteBuffer> EncodeChunk(v1::Frame& frame, const Payload& from,
                                               uint64_t offset, uint64_t size) override;
  absl::StatusOr<uint64_t> ChunkSize(const ParsedFrame& parsed) const override;
  absl::Status CopyChunk(ParsedFrame& parsed, ReceiveBuffer* into, uint64_t offset) override;

  const std::unique_ptr<SharedSegment> segment_;
};

// The same with a socket in place of the lane, which announces a chunk several times as cheaply.
class SharedMemorySocketChannel final : public SocketChannel {
 public:
  SharedMemorySocketChannel(std::shared_ptr<Socket> socket, std::unique_ptr<SharedSegment> segment)
      : SocketChannel(std::move(socket), segment->slot_bytes(), SharedSegment::kSlots),
        segment_(std::move(segment)) {}

  std::string_view kind() const override { return kSharedMemoryKind; }

 private:
  absl::StatusOr<std::vector<Buffer>> BodyOf(const Payload& from, uint64_t offset,
                                             uint64_t size) override;
  absl::StatusOr<Progress> TakeBody(Arrival& arrival) override;

  const std::unique_ptr<SharedSegment> segment_;
};

}  // namespace sluice
