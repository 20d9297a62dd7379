#pragma once

#include <memory>

#include "core/thread/mutex.h"
#include "transport/channel/channel.h"
#include "transport/channel/lane_window.h"
#include "transport/frame.h"
#include "transport/lane.h"

namespace sluice {

// What the channels that run on a lane have in common. Each chunk is announced by one frame, and
// the receiver returns credit for the chunks that it has copied, so that the sender stays within a
// window. A subclass decides where the bytes of a chunk travel.
class LaneChannel : public Channel, public std::enable_shared_from_this<LaneChannel> {
 public:
  void Start(std::shared_ptr<Listener> listener) final;
  bool ready() const final;
  bool TryReserve() final;
  absl::Status Send(const Chunk& chunk, const Payload& from, uint64_t offset) final;
  void Receive(const std::shared_ptr<ReceiveBuffer>& into, uint64_t offset) final;
  void Close() final;
  void Wake() final;
  void ExpectLongCallback() final;

 protected:
  // Credit goes back with the next chunk, or in a frame of its own after `credit_batch` chunks.
  LaneChannel(std::shared_ptr<Lane> lane, LaneWindow window, uint32_t credit_batch)
      : lane_(std::move(lane)), credit_batch_(credit_batch), window_(window) {}

  // One thread at a time sends, and one at a time receives.

  // Gives what to write for a chunk, of which `frame` has all but the bytes.
  virtual absl::StatusOr<grpc::ByteBuffer> EncodeChunk(v1::Frame& frame, const Payload& from,
                                                       uint64_t offset, uint64_t size) = 0;
  // The size of the chunk that a frame announces. An error breaks the channel.
  virtual absl::StatusOr<uint64_t> ChunkSize(const ParsedFrame& parsed) const = 0;
  // Copies that chunk to `offset` of `into`, or passes over it if `into` is null.
  virtual absl::Status CopyChunk(ParsedFrame& parsed, ReceiveBuffer* into, uint64_t offset) = 0;

  // These let a subclass carry frames of its own between the chunks.

  // A lane that carries only chunks and credit has no use for a long head.
  virtual absl::StatusOr<ParsedFrame> Parse(const grpc::ByteBuffer& bytes) {
    return ParseFrame(bytes, kShortHeadBytes);
  }
  // Sees every frame that arrives. An error breaks the channel.
  virtual absl::Status OnFrame(ParsedFrame&) { return absl::OkStatus(); }
  // Reserves the lane for one WriteFrame, whatever the window, unless a write is in flight.
  bool TryReserveFrame();
  void WriteFrame(grpc::ByteBuffer&& frame, bool more) { Write(std::move(frame), more, Chunk()); }

 private:
  EventLoop& loop() const { return lane_->loop(); }

  // `chunk.message` is 0 for a frame that is no chunk.
  void Write(grpc::ByteBuffer&& frame, bool more, const Chunk& chunk);
  void OnWritten(const Chunk& chunk, bool ok);
  void ReturnCreditIfDue();

  void Read();
  absl::Status OnRead();
  void ReadNext();
  void Break(const absl::Status& why);

  const std::shared_ptr<Lane> lane_;
  const uint32_t credit_batch_;
  std::shared_ptr<Listener> listener_;  // Set by Start.

  // From OnChunk until Receive, while the lane is not being read.
  Chunk announced_;
  ParsedFrame announcement_;

  mutable Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;  // Reserved, or a write is in flight.
  LaneWindow window_ ABSL_GUARDED_BY(mutex_);
  uint32_t credit_owed_ ABSL_GUARDED_BY(mutex_) = 0;
  // The credit that goes with the reserved chunk. Only the holder of the reservation uses it.
  uint32_t credit_in_chunk_ = 0;
};

}  // namespace sluice
