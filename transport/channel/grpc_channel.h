#pragma once

#include <memory>

#include "transport/channel/lane_channel.h"

namespace sluice {

// A data channel whose chunks travel inside the frames of its lane. gRPC sends host memory from
// where it is, and the receiver copies from gRPC's slices straight to the destination. It works
// wherever gRPC does, so it is the channel that is left when no other can be opened.
class GrpcChannel : public LaneChannel {
 public:
  GrpcChannel(std::shared_ptr<Lane> lane, size_t chunk_bytes)
      : LaneChannel(std::move(lane), LaneWindow::Adaptive(chunk_bytes),
                    LaneWindow::CreditBatch(chunk_bytes)) {}

  std::string_view kind() const final { return "gRPC"; }

 private:
  absl::StatusOr<grpc::ByteBuffer> EncodeChunk(v1::Frame& frame, const Payload& from,
                                               uint64_t offset, uint64_t size) final;
  absl::StatusOr<uint64_t> ChunkSize(const ParsedFrame& parsed) const final;
  absl::Status CopyChunk(ParsedFrame& parsed, ReceiveBuffer* into, uint64_t offset) final;
};

}  // namespace sluice
