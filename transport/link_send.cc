#include <span>

#include "core/status.h"
#include "core/text.h"
#include "transport/event_loop.h"
#include "transport/link.h"

namespace sluice {
namespace {

// Below this average size, copying pieces together costs less than a slice for each.
constexpr size_t kMinSliceBytes = 16 * kKiB;

absl::StatusOr<std::vector<Buffer>> CopyRange(const Payload& payload, uint64_t offset,
                                              uint64_t size) {
  ASSIGN_OR_RETURN(Buffer copy,
                   Buffer::Allocate(size, payload.on_gpu() ? Place::Pinned() : Place::Host()));
  RETURN_IF_ERROR(payload.Gather(offset, copy));
  return std::vector<Buffer>{std::move(copy)};
}

absl::StatusOr<grpc::ByteBuffer> EncodeWithPayload(const v1::Frame& head, const Payload& payload) {
  if (!payload.on_gpu() && payload.size() < kMinSliceBytes) {
    return EncodeFrameWithCopy(head, payload.blobs());
  }
  ASSIGN_OR_RETURN(const std::vector<Buffer> data, CopyRange(payload, 0, payload.size()));
  return EncodeFrame(head, data);
}

}  // namespace

absl::StatusOr<uint64_t> Link::Enqueue(v1::Frame& head, std::vector<Buffer> blobs) {
  if (const size_t bytes = head.ByteSizeLong(); bytes > kMaxHeadBytes - kKiB) {
    return ResourceExhausted("names, dims and LoD take ", FormatBytes(bytes), "; the limit is ",
                             FormatBytes(kMaxHeadBytes), " a call");
  }
  Payload payload(std::move(blobs));
  if (payload.size() <= std::min(kMaxInlineBytes, options_.chunk_bytes)) {
    ASSIGN_OR_RETURN(grpc::ByteBuffer frame, EncodeWithPayload(head, payload));
    MutexLock lock(mutex_);
    if (handler_ != nullptr) control_.emplace_back().Swap(&frame);
    return 0;
  }
  auto message = std::make_shared<Outgoing>();
  message->chunks = ChunkCount(payload.size());
  message->payload = std::move(payload);
  MutexLock lock(mutex_);
  if (handler_ == nullptr) return 0;
  message->number = ++last_sent_;
  head.set_message(message->number);
  head.set_await_seal(options_.seal);
  control_.push_back(EncodeFrame(head));
  outgoing_.push_back(message);
  if (options_.seal) unsealed_.insert(message->number);
  return message->number;
}

void Link::Abandon(uint64_t message) {
  v1::Frame notice;
  notice.set_abandon(message);
  MutexLock lock(mutex_);
  if (handler_ == nullptr) return;
  std::erase_if(outgoing_, [&](const auto& outgoing) { return outgoing->number == message; });
  unsealed_.erase(message);
  control_.push_back(EncodeFrame(notice));
}

void Link::Flush() {
  LanePtr first;
  std::vector<LanePtr> bulk;
  {
    MutexLock lock(mutex_);
    uint64_t chunks = 0;
    for (size_t i = 0; i < outgoing_.size() && chunks < lanes_.size(); ++i) {
      chunks += outgoing_[i]->chunks - outgoing_[i]->taken;
    }
    for (const LanePtr& lane : lanes_) {
      if (lane->writing) continue;
      if (lane->first) {
        first = lane;
      } else if (bulk.size() < chunks && !lane->window.full()) {
        bulk.push_back(lane);
      }
    }
  }
  if (first != nullptr) Pump(first);
  if (bulk.empty()) return;
  // Starting a lane copies a whole chunk, so the others start on other threads.
  for (const LanePtr& lane : std::span(bulk).subspan(1)) {
    lane->lane->loop().Post([self = shared_from_this(), lane] { self->Pump(lane); });
  }
  Pump(bulk.front());
}

void Link::Send(v1::Frame frame) {
  Enqueue(frame).IgnoreError();
  Flush();
}

bool Link::OwesCredit(const LaneState& lane) const {
  return lane.slots_to_free >=
         (lane.segment != nullptr ? 1 : LaneWindow::CreditBatch(options_.chunk_bytes));
}

void Link::Pump(const LanePtr& lane) {
  grpc::ByteBuffer bytes;
  bool more = false;
  v1::Frame frame;
  std::shared_ptr<Outgoing> message;
  {
    MutexLock lock(mutex_);
    if (handler_ == nullptr || lane->writing) return;
    if (lane->first && !control_.empty()) {
      bytes.Swap(&control_.front());
      control_.pop_front();
      more = !control_.empty();
    } else {
      message = TakeChunk(*lane, frame);
      if (message == nullptr && !OwesCredit(*lane)) return;
      frame.set_freed_slots(std::exchange(lane->slots_to_free, 0));
    }
    lane->writing = true;
  }
  if (message != nullptr) {
    lane->lane->loop().NoteChunk(*lane->lane);
    absl::StatusOr<grpc::ByteBuffer> chunk = EncodeChunk(*lane, message->payload, frame);
    if (chunk.ok()) {
      bytes.Swap(&*chunk);
    } else {
      FailChunk(*lane, message->number, chunk.status());
      frame.clear_chunk_of();
    }
  }
  if (!bytes.Valid()) bytes = EncodeFrame(frame);
  lane->lane->Write(bytes, more, [self = shared_from_this(), lane, message](bool ok) {
    self->OnWritten(lane, message, ok);
  });
}

std::shared_ptr<Link::Outgoing> Link::TakeChunk(LaneState& lane, v1::Frame& frame) {
  if (outgoing_.empty() || (lane.first && lanes_.size() > 1)) return nullptr;
  if (lane.window.full()) return nullptr;
  lane.window.Take(Clock::now());
  std::shared_ptr<Outgoing> message = outgoing_.front();
  frame.set_chunk_of(message->number);
  frame.set_chunk_index(message->taken++);
  if (message->taken == message->chunks) outgoing_.pop_front();
  return message;
}

absl::StatusOr<grpc::ByteBuffer> Link::EncodeChunk(LaneState& lane, const Payload& payload,
                                                   v1::Frame& frame) const {
  const uint64_t offset = frame.chunk_index() * options_.chunk_bytes;
  const uint64_t size = ChunkSize(payload.size(), frame.chunk_index());
  if (lane.segment != nullptr) {
    if (payload.on_gpu()) lane.segment->PinOnce();
    RETURN_IF_ERROR(payload.Gather(offset, lane.segment->SendSlot(lane.slots_written, size)));
    ++lane.slots_written;
    frame.set_shared_bytes(size);
    return EncodeFrame(frame);
  }
  std::vector<Buffer> pieces = payload.Pieces(offset, size);
  if (payload.on_gpu() || (pieces.size() - 1) * kMinSliceBytes > size) {
    ASSIGN_OR_RETURN(pieces, CopyRange(payload, offset, size));
  }
  return EncodeFrame(frame, pieces);
}

void Link::FailChunk(LaneState& lane, uint64_t message, const absl::Status& why) {
  {
    MutexLock lock(mutex_);
    lane.window.Untake();
  }
  Abandon(message);
  if (const std::shared_ptr<Handler> current = handler()) current->OnSendFailed(message, why);
  Flush();
}

void Link::OnWritten(const LanePtr& lane, const std::shared_ptr<Outgoing>& message, bool ok) {
  if (!ok) return Close(Unavailable("the connection broke"));
  bool seal = false;
  {
    MutexLock lock(mutex_);
    lane->writing = false;
    seal = message != nullptr && ++message->written == message->chunks &&
           unsealed_.erase(message->number) > 0;
  }
  if (seal) {
    v1::Frame frame;
    frame.set_seal(message->number);
    Send(std::move(frame));
  }
  Pump(lane);
}

}  // namespace sluice
