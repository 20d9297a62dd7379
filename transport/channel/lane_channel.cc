#include "transport/channel/lane_channel.h"

#include <utility>

#include "core/status.h"
#include "transport/event_loop.h"

namespace sluice {

void LaneChannel::Start(std::shared_ptr<Listener> listener) {
  listener_ = std::move(listener);
  Read();
}

bool LaneChannel::ready() const {
  MutexLock lock(mutex_);
  return !closed_ && !writing_ && !window_.full();
}

bool LaneChannel::TryReserve() {
  MutexLock lock(mutex_);
  if (closed_ || writing_ || window_.full()) return false;
  writing_ = true;
  window_.Take(Clock::now());
  credit_in_chunk_ = std::exchange(credit_owed_, 0);
  return true;
}

bool LaneChannel::TryReserveFrame() {
  MutexLock lock(mutex_);
  return !closed_ && !std::exchange(writing_, true);
}

absl::Status LaneChannel::Send(const Chunk& chunk, const Payload& from, uint64_t offset) {
  loop().NoteChunk(*lane_);
  v1::Frame frame;
  frame.set_chunk_of(chunk.message);
  frame.set_chunk_index(chunk.index);
  frame.set_freed_slots(credit_in_chunk_);
  absl::StatusOr<grpc::ByteBuffer> bytes = EncodeChunk(frame, from, offset, chunk.size);
  if (bytes.ok()) {
    Write(std::move(*bytes), false, chunk);
    return absl::OkStatus();
  }
  {
    MutexLock lock(mutex_);
    writing_ = false;
    window_.Untake();
    credit_owed_ += credit_in_chunk_;
  }
  ReturnCreditIfDue();
  return bytes.status();
}

void LaneChannel::Write(grpc::ByteBuffer&& frame, bool more, const Chunk& chunk) {
  lane_->Write(std::move(frame), more,
               [self = shared_from_this(), chunk](bool ok) { self->OnWritten(chunk, ok); });
}

void LaneChannel::OnWritten(const Chunk& chunk, bool ok) {
  if (!ok) return Break(Unavailable("the connection broke"));
  bool credit_due = false;
  {
    MutexLock lock(mutex_);
    writing_ = false;
    credit_due = credit_owed_ >= credit_batch_;
  }
  if (chunk.message != 0) listener_->OnChunkSent(chunk);
  listener_->OnReady(*this);
  if (credit_due) ReturnCreditIfDue();
}

void LaneChannel::ReturnCreditIfDue() {
  v1::Frame frame;
  {
    MutexLock lock(mutex_);
    if (closed_ || writing_ || credit_owed_ < credit_batch_) return;
    writing_ = true;
    frame.set_freed_slots(std::exchange(credit_owed_, 0));
  }
  WriteFrame(EncodeFrame(frame), false);
}

void LaneChannel::Read() {
  lane_->Read([self = shared_from_this()](bool ok) {
    const absl::Status status = ok ? self->OnRead() : Unavailable("the connection broke");
    if (!status.ok()) self->Break(status);
  });
}

absl::Status LaneChannel::OnRead() {
  listener_->OnHeard();
  absl::StatusOr<ParsedFrame> parsed = Parse(lane_->received());
  lane_->received().Clear();
  if (!parsed.ok()) return parsed.status();
  const uint64_t message = parsed->frame.chunk_of();
  const uint32_t credit = parsed->frame.freed_slots();
  if (credit != 0) {
    MutexLock lock(mutex_);
    if (!window_.Credit(credit, Clock::now())) return InvalidArgument("too many slots freed");
  }
  RETURN_IF_ERROR(OnFrame(*parsed));
  if (message == 0) {
    if (credit != 0) listener_->OnReady(*this);
    ReadNext();
    return absl::OkStatus();
  }
  loop().NoteChunk(*lane_);
  ASSIGN_OR_RETURN(const uint64_t size, ChunkSize(*parsed));
  const Chunk chunk = {message, parsed->frame.chunk_index(), size};
  announced_ = chunk;
  announcement_ = *std::move(parsed);
  listener_->OnChunk(shared_from_this(), chunk);
  return absl::OkStatus();
}

void LaneChannel::Receive(const std::shared_ptr<ReceiveBuffer>& into, uint64_t offset) {
  // Freeing gRPC's slices takes a moment, and so comes last.
  ParsedFrame parsed = std::move(announcement_);
  const absl::Status copied = CopyChunk(parsed, into.get(), offset);
  {
    MutexLock lock(mutex_);
    ++credit_owed_;
  }
  if (into != nullptr) listener_->OnChunkReceived(*this, announced_, copied);
  // The frame may have brought credit, and a chunk that leaves now takes this one's credit along.
  listener_->OnReady(*this);
  ReturnCreditIfDue();
  ReadNext();
}

// gRPC answers a new read with a window update, in a packet of its own unless a write came first.
void LaneChannel::ReadNext() {
  loop().BeforeNextWait([self = shared_from_this()] { self->Read(); });
}

void LaneChannel::Close() {
  {
    MutexLock lock(mutex_);
    closed_ = true;
  }
  lane_->Cancel();
}

void LaneChannel::Wake() {
  loop().Post([self = shared_from_this()] { self->listener_->OnReady(*self); });
}

void LaneChannel::ExpectLongCallback() { loop().EnsureListener(); }

void LaneChannel::Break(const absl::Status& why) {
  {
    MutexLock lock(mutex_);
    if (std::exchange(closed_, true)) return;
  }
  lane_->Cancel();
  listener_->OnBroken(why);
}

}  // namespace sluice
