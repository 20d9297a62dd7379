#include "transport/message_sender.h"

#include <span>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

constexpr uint64_t kBacklogStep = 64 * kKiB;
// Behind this much, a frame refers to its payload, since a copy would be held for long.
constexpr uint64_t kLongBacklog = kMiB;
constexpr uint64_t kBytesOfQueuedFrame = 512;

absl::StatusOr<grpc::ByteBuffer> EncodeWithPayload(const v1::Frame& head, const Payload& payload) {
  if (!payload.on_gpu() && payload.size() < kMinSliceBytes) {
    return EncodeFrameWithCopy(head, payload.blobs());
  }
  ASSIGN_OR_RETURN(Buffer copy, payload.CopyToHost(0, payload.size()));
  return EncodeFrame(head, {std::move(copy)});
}

}  // namespace

void MessageSender::SetControlLane(std::shared_ptr<ControlLane> control) {
  MutexLock lock(mutex_);
  control_ = std::move(control);
}

void MessageSender::AddChannel(std::shared_ptr<Channel> channel) {
  MutexLock lock(mutex_);
  channels_.push_back(std::move(channel));
}

absl::StatusOr<uint64_t> MessageSender::Enqueue(v1::Frame& head, std::vector<Buffer> blobs) {
  if (const size_t bytes = head.ByteSizeLong(); bytes > kMaxHeadBytes - kKiB) {
    return ResourceExhausted("names, dims and LoD take ", FormatBytes(bytes), "; the limit is ",
                             FormatBytes(kMaxHeadBytes), " a call");
  }
  Payload payload(std::move(blobs));
  if (payload.size() <= std::min(kMaxInlineBytes, chunk_bytes_)) {
    const bool shares = !seal_ && !payload.on_gpu() && backlog_ >= kLongBacklog &&
                        payload.size() >= payload.blobs().size() * kMinSliceBytes;
    ASSIGN_OR_RETURN(grpc::ByteBuffer frame, shares ? EncodeFrame(head, payload.blobs())
                                                    : EncodeWithPayload(head, payload));
    MutexLock lock(mutex_);
    if (!closed_) Queue(std::move(frame), shares ? payload.size() : 0);
    return 0;
  }
  auto message = std::make_shared<Outgoing>();
  message->chunks = ChunkCount(payload.size(), chunk_bytes_);
  message->payload = std::move(payload);
  MutexLock lock(mutex_);
  if (closed_) return 0;
  message->number = ++last_message_;
  head.set_message(message->number);
  head.set_await_seal(seal_);
  Queue(EncodeFrame(head));
  outgoing_.push_back(message);
  if (seal_) unsealed_[message->number] = message->chunks;
  return message->number;
}

void MessageSender::Queue(grpc::ByteBuffer&& frame, uint64_t shared_bytes) {
  QueuedFrame& queued = frames_.emplace_back();
  queued.memory = kBytesOfQueuedFrame + frame.Length() - shared_bytes;
  queued.bytes.Swap(&frame);
  SetBacklog(backlog_ + queued.memory);
}

void MessageSender::SetBacklog(uint64_t bytes) {
  const auto steps = static_cast<int64_t>(bytes / kBacklogStep - backlog_ / kBacklogStep);
  backlog_.store(bytes, std::memory_order_relaxed);
  if (steps != 0 && on_backlog_) on_backlog_(steps * static_cast<int64_t>(kBacklogStep));
}

void MessageSender::Abandon(uint64_t message) {
  v1::Frame notice;
  notice.set_abandon(message);
  MutexLock lock(mutex_);
  if (closed_) return;
  std::erase_if(outgoing_, [&](const auto& outgoing) { return outgoing->number == message; });
  unsealed_.erase(message);
  Queue(EncodeFrame(notice));
}

void MessageSender::Flush() {
  std::shared_ptr<Channel> control;
  std::vector<std::shared_ptr<Channel>> ready;
  {
    MutexLock lock(mutex_);
    if (frames_.empty() && outgoing_.empty()) return;
    control = control_;
    uint64_t chunks = 0;
    for (size_t i = 0; i < outgoing_.size() && chunks < channels_.size(); ++i) {
      chunks += outgoing_[i]->chunks - outgoing_[i]->taken;
    }
    for (size_t i = 0; i < channels_.size() && ready.size() < chunks; ++i) {
      if (channels_[i]->ready()) ready.push_back(channels_[i]);
    }
  }
  if (control != nullptr) SendNext(*control);
  if (ready.empty()) return;
  // Sending copies a whole chunk, so the other channels start on other threads.
  for (const std::shared_ptr<Channel>& channel : std::span(ready).subspan(1)) channel->Wake();
  SendNext(*ready.front());
}

void MessageSender::SendNext(Channel& channel) {
  ControlLane* frame_lane = nullptr;
  grpc::ByteBuffer frame;
  bool more_frames = false;
  std::shared_ptr<Outgoing> message;
  uint64_t index = 0;
  {
    MutexLock lock(mutex_);
    const bool is_control = &channel == control_.get();
    if (is_control && !frames_.empty()) {
      if (!control_->TryReserveFrame()) return;
      frame_lane = control_.get();
      frame.Swap(&frames_.front().bytes);
      SetBacklog(backlog_ - std::exchange(writing_memory_, frames_.front().memory));
      frames_.pop_front();
      more_frames = !frames_.empty();
    } else {
      if (is_control && writing_memory_ >= kBacklogStep && channel.ready()) {
        SetBacklog(backlog_ - std::exchange(writing_memory_, 0));
      }
      if (outgoing_.empty() || (is_control && !channels_.empty()) || !channel.TryReserve()) return;
      message = outgoing_.front();
      index = message->taken++;
      if (message->taken == message->chunks) outgoing_.pop_front();
    }
  }
  if (frame_lane != nullptr) return frame_lane->WriteFrame(std::move(frame), more_frames);
  const Chunk chunk = {message->number, index,
                       ChunkBytesAt(index, message->payload.size(), chunk_bytes_)};
  const absl::Status sent = channel.Send(chunk, message->payload, index * chunk_bytes_);
  if (sent.ok()) return;
  // Several threads may each have failed with a chunk of this message.
  if (!message->failed.exchange(true)) {
    Abandon(chunk.message);
    on_failure_(chunk.message, sent);
  }
  Flush();
}

void MessageSender::OnChunkSent(const Chunk& chunk) {
  if (!seal_) return;
  {
    MutexLock lock(mutex_);
    const auto found = unsealed_.find(chunk.message);
    if (found == unsealed_.end() || --found->second > 0) return;
    unsealed_.erase(found);
    v1::Frame seal;
    seal.set_seal(chunk.message);
    Queue(EncodeFrame(seal));
  }
  Flush();
}

void MessageSender::Close() {
  MutexLock lock(mutex_);
  closed_ = true;
  control_ = nullptr;
  channels_.clear();
  frames_.clear();
  writing_memory_ = 0;
  SetBacklog(0);
  outgoing_.clear();
  unsealed_.clear();
}

}  // namespace sluice
