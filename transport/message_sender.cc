#include "transport/message_sender.h"

#include <bit>
#include <cmath>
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

// Each chunk has a cost of its own, and the first and the last keep all other channels idle. The
// sum of the two is least at a size that grows with the payload's root.
uint64_t ChunkBytesToFit(uint64_t payload_bytes) {
  const auto root = static_cast<uint64_t>(std::sqrt(static_cast<double>(payload_bytes)));
  return std::max(256 * kKiB, std::bit_floor(160 * root));
}

absl::Status CheckHeadSize(const v1::Frame& head) {
  const size_t bytes = head.ByteSizeLong();
  if (bytes <= kMaxHeadBytes - kKiB) return absl::OkStatus();
  return ResourceExhausted("names, dims and LoD take ", FormatBytes(bytes), "; the limit is ",
                           FormatBytes(kMaxHeadBytes), " a call");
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
  RETURN_IF_ERROR(CheckHeadSize(head));
  Payload payload(std::move(blobs));
  if (payload.size() <= std::min(kMaxInlineBytes, chunk_bytes_)) {
    const bool shares = !seal_ && !payload.on_gpu() && backlog_ >= kLongBacklog &&
                        payload.size() >= payload.blobs().size() * kMinSliceBytes;
    // Moving a ByteBuffer out of this would copy it, and the copy would outlive the hand-over.
    absl::StatusOr<grpc::ByteBuffer> frame =
        shares ? EncodeFrame(head, payload.blobs()) : EncodeWithPayload(head, payload);
    RETURN_IF_ERROR(frame.status());
    MutexLock lock(mutex_);
    if (!closed_) Queue(*std::move(frame), shares ? payload.size() : 0);
    return 0;
  }
  MutexLock lock(mutex_);
  if (closed_) return 0;
  const std::shared_ptr<Outgoing> message = Announce(head, std::move(payload));
  outgoing_.push_back({message, 0, message->chunks});
  return message->number;
}

absl::StatusOr<uint64_t> MessageSender::EnqueueUnfinished(v1::Frame& head,
                                                          std::vector<Buffer> blobs) {
  RETURN_IF_ERROR(CheckHeadSize(head));
  Payload payload(std::move(blobs));
  payload.KeepInCache();
  MutexLock lock(mutex_);
  if (closed_) return 0;
  const std::shared_ptr<Outgoing> message = Announce(head, std::move(payload));
  unfinished_[message->number] = {message, std::vector<uint32_t>(message->chunks)};
  return message->number;
}

std::shared_ptr<MessageSender::Outgoing> MessageSender::Announce(v1::Frame& head, Payload payload) {
  auto message = std::make_shared<Outgoing>();
  message->number = ++last_message_;
  message->chunk_bytes = fits_chunks_
                             ? std::min<uint64_t>(chunk_bytes_, ChunkBytesToFit(payload.size()))
                             : chunk_bytes_;
  if (message->chunk_bytes != chunk_bytes_) head.set_chunk_bytes(message->chunk_bytes);
  message->chunks = ChunkCount(payload.size(), message->chunk_bytes);
  message->payload = std::move(payload);
  head.set_message(message->number);
  head.set_await_seal(seal_);
  Queue(EncodeFrame(head));
  if (seal_) unsealed_[message->number] = message->chunks;
  return message;
}

void MessageSender::Release(uint64_t message, uint64_t offset, uint64_t size) {
  MutexLock lock(mutex_);
  const auto found = unfinished_.find(message);
  if (found == unfinished_.end()) return;
  Unfinished& unfinished = found->second;
  const uint64_t total = unfinished.message->payload.size();
  const uint64_t chunk_bytes = unfinished.message->chunk_bytes;
  for (const uint64_t end = offset + size; offset < end;) {
    const uint64_t index = offset / chunk_bytes;
    const uint64_t bytes = std::min(end, (index + 1) * chunk_bytes) - offset;
    offset += bytes;
    if ((unfinished.released_bytes[index] += bytes) == ChunkBytesAt(index, total, chunk_bytes))
      outgoing_.push_back({unfinished.message, index, index + 1});
  }
  if ((unfinished.total_released += size) == total) unfinished_.erase(found);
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
  std::erase_if(outgoing_, [&](const Run& run) { return run.message->number == message; });
  unfinished_.erase(message);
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
      chunks += outgoing_[i].end - outgoing_[i].next;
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
      Run& run = outgoing_.front();
      message = run.message;
      index = run.next++;
      if (run.next == run.end) outgoing_.pop_front();
    }
  }
  if (frame_lane != nullptr) return frame_lane->WriteFrame(std::move(frame), more_frames);
  const Chunk chunk = {message->number, index,
                       ChunkBytesAt(index, message->payload.size(), message->chunk_bytes)};
  const absl::Status sent = channel.Send(chunk, message->payload, index * message->chunk_bytes);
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
  unfinished_.clear();
  unsealed_.clear();
}

}  // namespace sluice
