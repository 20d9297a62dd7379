#include "transport/message_receiver.h"

#include <utility>

#include "core/status.h"
#include "transport/frame.h"

namespace sluice {

absl::Status MessageReceiver::Begin(uint64_t message, uint64_t chunk_bytes, bool awaits_seal,
                                    const std::shared_ptr<ReceiveBuffer>& buffer) {
  if (chunk_bytes == 0) chunk_bytes = chunk_bytes_;
  if (chunk_bytes < kMinChunkBytes || chunk_bytes > chunk_bytes_)
    return InvalidArgument("chunks of ", chunk_bytes, " bytes do not fit the link");
  std::vector<EarlyChunk> early;
  absl::Status refusal;
  {
    MutexLock lock(mutex_);
    if (closed_) return Cancelled("the link is closed");
    if (message != last_message_ + 1) return InvalidArgument("messages are out of order");
    last_message_ = message;
    early.swap(early_);
    if (buffer != nullptr && buffer->size() == 0) {
      refusal = InvalidArgument("an empty payload cannot come in chunks");
    } else if (buffer != nullptr && incoming_.size() >= max_unfinished_) {
      refusal = ResourceExhausted("this client has ", incoming_.size(),
                                  " half-finished uploads, which is the limit");
    } else if (buffer != nullptr) {
      const uint64_t chunks = ChunkCount(buffer->size(), chunk_bytes);
      incoming_[message] = {buffer, chunk_bytes, std::vector<bool>(chunks), chunks + awaits_seal,
                            awaits_seal};
    }
  }
  if (!refusal.ok()) buffer->Finish(refusal);
  for (const auto& [channel, chunk] : early) {
    RETURN_IF_ERROR(OnChunk(channel, chunk, /*may_overtake=*/true));
  }
  return absl::OkStatus();
}

absl::Status MessageReceiver::OnChunk(const std::shared_ptr<Channel>& channel, const Chunk& chunk,
                                      bool may_overtake) {
  std::shared_ptr<ReceiveBuffer> buffer;  // Stays null for a message that is dropped or abandoned.
  uint64_t offset = 0;
  {
    MutexLock lock(mutex_);
    if (closed_) return absl::OkStatus();
    if (may_overtake && chunk.message > last_message_) {
      early_.push_back({channel, chunk});
      return absl::OkStatus();
    }
    if (const auto found = incoming_.find(chunk.message); found != incoming_.end()) {
      std::vector<bool>& seen = found->second.seen;
      const uint64_t chunk_bytes = found->second.chunk_bytes;
      buffer = found->second.buffer;
      if (chunk.index >= seen.size() || seen[chunk.index] ||
          chunk.size != ChunkBytesAt(chunk.index, buffer->size(), chunk_bytes)) {
        return InvalidArgument("chunk ", chunk.index, " of ", chunk.size,
                               " bytes does not fit its message");
      }
      seen[chunk.index] = true;
      offset = chunk.index * chunk_bytes;
    }
  }
  channel->Receive(buffer, offset);
  return absl::OkStatus();
}

void MessageReceiver::OnChunkReceived(Channel& channel, const Chunk& chunk,
                                      const absl::Status& status) {
  std::shared_ptr<ReceiveBuffer> buffer;
  uint64_t offset = 0;
  {
    MutexLock lock(mutex_);
    const auto found = incoming_.find(chunk.message);
    if (found == incoming_.end()) return;
    offset = chunk.index * found->second.chunk_bytes;
    buffer = found->second.buffer;
  }
  if (status.ok()) buffer->NoteFilled(offset, chunk.size);
  CountPart(channel, chunk.message, status);
}

void MessageReceiver::OnSeal(Channel& channel, uint64_t message) {
  {
    MutexLock lock(mutex_);
    const auto found = incoming_.find(message);
    if (found == incoming_.end() || !std::exchange(found->second.awaits_seal, false)) return;
  }
  CountPart(channel, message, absl::OkStatus());
}

void MessageReceiver::OnAbandon(uint64_t message) {
  decltype(incoming_)::node_type abandoned;
  {
    MutexLock lock(mutex_);
    abandoned = incoming_.extract(message);
  }
  if (abandoned) abandoned.mapped().buffer->Finish(Cancelled("the sender gave up"));
}

void MessageReceiver::CountPart(Channel& channel, uint64_t message, const absl::Status& status) {
  std::shared_ptr<ReceiveBuffer> buffer;
  {
    MutexLock lock(mutex_);
    const auto found = incoming_.find(message);
    if (found == incoming_.end() || (--found->second.missing > 0 && status.ok())) return;
    buffer = std::move(found->second.buffer);
    incoming_.erase(found);
  }
  channel.ExpectLongCallback();
  buffer->Finish(status);
}

void MessageReceiver::Close() {
  std::map<uint64_t, Incoming> incoming;
  std::vector<EarlyChunk> early;
  {
    MutexLock lock(mutex_);
    closed_ = true;
    incoming.swap(incoming_);
    early.swap(early_);
  }
  for (const auto& [number, message] : incoming) message.buffer->Close();
}

}  // namespace sluice
