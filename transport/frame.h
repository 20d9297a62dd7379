#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <algorithm>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"
#include "serde/slices.h"

namespace sluice {

// Payloads up to this size travel with their head. They are copied, which at this size costs less
// than the frames it saves.
inline constexpr size_t kMaxInlineBytes = 256 * kKiB;
inline constexpr size_t kMinChunkBytes = 64;
inline constexpr size_t kMaxChunkBytes = 16 * kMiB;
// Everything in a frame but its data: names, dims and LoD.
inline constexpr size_t kMaxHeadBytes = 256 * kMiB;
// Below this average size, copying pieces together costs less than a slice for each.
inline constexpr size_t kMinSliceBytes = 16 * kKiB;

// A payload is cut into chunks of `chunk_bytes`, of which the last may be shorter.
inline uint64_t ChunkCount(uint64_t payload_bytes, uint64_t chunk_bytes) {
  return (payload_bytes + chunk_bytes - 1) / chunk_bytes;
}
inline uint64_t ChunkBytesAt(uint64_t index, uint64_t payload_bytes, uint64_t chunk_bytes) {
  return std::min(chunk_bytes, payload_bytes - index * chunk_bytes);
}

// A valid Frame message whose `data` field is the given host memory, not a copy of it.
grpc::ByteBuffer EncodeFrame(const v1::Frame& frame, const std::vector<Buffer>& data = {});
// The same in one slice, which holds a copy of the data.
grpc::ByteBuffer EncodeFrameWithCopy(const v1::Frame& frame, const std::vector<Buffer>& data);

// A frame whose data is still in the slices that it arrived in.
struct ParsedFrame {
  v1::Frame frame;
  SliceReader data;
  // The size on the wire of all but the data.
  size_t head_bytes = 0;
};

// Fails with RESOURCE_EXHAUSTED, before it allocates for the head, if that is over
// `max_head_bytes`.
absl::StatusOr<ParsedFrame> ParseFrame(const grpc::ByteBuffer& bytes,
                                       size_t max_head_bytes = kMaxHeadBytes);

// A head up to this size is parsed without asking, and takes at most kMostGrowth times as much.
inline constexpr size_t kShortHeadBytes = 4 * kKiB;
inline constexpr size_t kMostGrowth = 64;

// What can be learnt of a frame with a long head in little memory.
struct FrameOutline {
  // The frame without its strings and lists, except `forget`. That is enough to refuse a request.
  v1::Frame frame;
  // An upper estimate of the memory that the whole head takes once parsed.
  uint64_t parsed_bytes = 0;
};

FrameOutline OutlineFrame(const grpc::ByteBuffer& bytes);

}  // namespace sluice
