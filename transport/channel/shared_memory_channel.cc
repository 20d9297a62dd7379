#include "transport/channel/shared_memory_channel.h"

#include "core/status.h"

namespace sluice {

absl::StatusOr<grpc::ByteBuffer> SharedMemoryChannel::EncodeChunk(v1::Frame& frame,
                                                                  const Payload& from,
                                                                  uint64_t offset, uint64_t size) {
  RETURN_IF_ERROR(segment_->FillNextSlot(from, offset, size));
  frame.set_shared_bytes(size);
  return EncodeFrame(frame);
}

// The protocol also lets a sender put a chunk into its frame, and then it takes no slot.
absl::StatusOr<uint64_t> SharedMemoryChannel::ChunkSize(const ParsedFrame& parsed) const {
  const uint64_t size = parsed.frame.shared_bytes();
  if (size > segment_->slot_bytes()) {
    return InvalidArgument("a chunk of ", size, " bytes does not fit a slot of ",
                           segment_->slot_bytes());
  }
  return size != 0 ? size : parsed.data.remaining();
}

absl::Status SharedMemoryChannel::CopyChunk(ParsedFrame& parsed, ReceiveBuffer* into,
                                            uint64_t offset) {
  const uint64_t size = parsed.frame.shared_bytes();
  if (size == 0) return into != nullptr ? into->Fill(offset, parsed.data) : absl::OkStatus();
  return segment_->EmptyNextSlot(into, offset, size);
}

absl::StatusOr<std::vector<Buffer>> SharedMemorySocketChannel::BodyOf(const Payload& from,
                                                                      uint64_t offset,
                                                                      uint64_t size) {
  RETURN_IF_ERROR(segment_->FillNextSlot(from, offset, size));
  return std::vector<Buffer>();
}

absl::StatusOr<SocketChannel::Progress> SharedMemorySocketChannel::TakeBody(Arrival& arrival) {
  arrival.status = segment_->EmptyNextSlot(arrival.into.get(), arrival.offset, arrival.chunk.size);
  return Progress::kWhole;
}

}  // namespace sluice
