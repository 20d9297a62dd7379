#include "transport/channel/grpc_channel.h"

#include "core/status.h"

namespace sluice {

absl::StatusOr<grpc::ByteBuffer> GrpcChannel::EncodeChunk(v1::Frame& frame, const Payload& from,
                                                          uint64_t offset, uint64_t size) {
  if (!from.on_gpu() && (from.CountPieces(offset, size) - 1) * kMinSliceBytes <= size) {
    return EncodeFrame(frame, from.Pieces(offset, size));
  }
  ASSIGN_OR_RETURN(Buffer copy, from.CopyToHost(offset, size));
  return EncodeFrame(frame, {std::move(copy)});
}

absl::StatusOr<uint64_t> GrpcChannel::ChunkSize(const ParsedFrame& parsed) const {
  if (parsed.frame.shared_bytes() != 0) return InvalidArgument("this lane shares no memory");
  return parsed.data.remaining();
}

absl::Status GrpcChannel::CopyChunk(ParsedFrame& parsed, ReceiveBuffer* into, uint64_t offset) {
  return into != nullptr ? into->Fill(offset, parsed.data) : absl::OkStatus();
}

}  // namespace sluice
