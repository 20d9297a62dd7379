#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "core/thread/mutex.h"
#include "transport/channel/channel.h"
#include "transport/control_lane.h"

namespace sluice {

// The sending half of a Link. It queues frames for the control lane, cuts large payloads into
// chunks, and gives the next chunk to whichever data channel is ready. Thread-safe.
class MessageSender {
 public:
  using OnFailure = std::function<void(uint64_t message, const absl::Status& why)>;
  // Runs under the sender's lock. The changes come in steps of 64 KiB, and add up to 0 by Close.
  using OnBacklog = std::function<void(int64_t change)>;

  // See Link::Options for the two flags, and Link::Handler::OnSendFailed for `on_failure`. Whatever
  // a channel keeps alive as its listener must keep this object alive.
  MessageSender(size_t chunk_bytes, bool fits_chunks, bool seal, OnBacklog on_backlog,
                OnFailure on_failure)
      : chunk_bytes_(chunk_bytes),
        fits_chunks_(fits_chunks),
        seal_(seal),
        on_backlog_(std::move(on_backlog)),
        on_failure_(std::move(on_failure)) {}

  // Neither writes anything yet. The control lane gets no more chunks once there is a channel.
  void SetControlLane(std::shared_ptr<ControlLane> control);
  void AddChannel(std::shared_ptr<Channel> channel);

  // As in Link.
  absl::StatusOr<uint64_t> Enqueue(v1::Frame& head, std::vector<Buffer> blobs);
  absl::StatusOr<uint64_t> EnqueueUnfinished(v1::Frame& head, std::vector<Buffer> blobs);
  void Release(uint64_t message, uint64_t offset, uint64_t size);
  void Abandon(uint64_t message);
  void Flush();

  // Gives `channel` the next frame or chunk, if there is one and it is ready.
  void SendNext(Channel& channel);
  // Seals the message after its last chunk.
  void OnChunkSent(const Chunk& chunk);

  // Drops what is queued, and all that is queued later.
  void Close();

 private:
  struct Outgoing {
    uint64_t number = 0;
    Payload payload;
    uint64_t chunk_bytes = 0;
    uint64_t chunks = 0;
    std::atomic<bool> failed = false;
  };

  // Chunks [next, end) of a message, which wait for a channel.
  struct Run {
    std::shared_ptr<Outgoing> message;
    uint64_t next = 0;
    uint64_t end = 0;
  };

  struct Unfinished {
    std::shared_ptr<Outgoing> message;
    // Of each chunk, and of all.
    std::vector<uint32_t> released_bytes;
    uint64_t total_released = 0;
  };

  struct QueuedFrame {
    grpc::ByteBuffer bytes;
    uint64_t memory = 0;
  };

  // Numbers a message that goes in chunks, and queues its head.
  std::shared_ptr<Outgoing> Announce(v1::Frame& head, Payload payload)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Takes `frame`, of which `shared_bytes` are not its own memory.
  void Queue(grpc::ByteBuffer&& frame, uint64_t shared_bytes = 0)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetBacklog(uint64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t chunk_bytes_;
  const bool fits_chunks_;
  const bool seal_;
  const OnBacklog on_backlog_;
  const OnFailure on_failure_;
  // The memory of `frames_` and of the frame being written. It changes under the lock.
  std::atomic<uint64_t> backlog_ = 0;

  Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::shared_ptr<ControlLane> control_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Channel>> channels_ ABSL_GUARDED_BY(mutex_);
  std::deque<QueuedFrame> frames_ ABSL_GUARDED_BY(mutex_);
  uint64_t writing_memory_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<Run> outgoing_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, Unfinished> unfinished_ ABSL_GUARDED_BY(mutex_);
  // For each message that awaits its seal, the chunks that have not been sent.
  std::map<uint64_t, uint64_t> unsealed_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_message_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice
