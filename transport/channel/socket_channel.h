#pragma once

#include <array>
#include <memory>
#include <vector>

#include "core/thread/mutex.h"
#include "core/thread/timer.h"
#include "transport/byte_ranges.h"
#include "transport/channel/channel.h"

namespace sluice {

// What the channels that have a TCP connection to themselves have in common. Each chunk is
// announced by a header of fixed size, and the receiver returns credit for the chunks that it has
// taken, so that the sender stays within a window. A subclass decides where a chunk's bytes travel.
class SocketChannel : public Channel, public std::enable_shared_from_this<SocketChannel> {
 public:
  // The kernel copies a third more slowly between addresses that are not aligned alike. So each
  // header is this long, and follows as much padding as rounds the size in the one before up to
  // that.
  static constexpr size_t kAlignment = 64;

  // On the wire it is little-endian.
  struct Header {
    // 0 if no chunk follows.
    uint64_t message = 0;
    uint64_t index = 0;
    uint32_t size = 0;
    // The chunks that the sender of this header has taken since its last.
    uint16_t credit = 0;
    // If not 0, the other end is to send a header soon.
    uint16_t ping = 0;
    std::array<char, kAlignment - 24> unused = {};
  };

  void Start(std::shared_ptr<Listener> listener) final;
  bool ready() const final;
  bool TryReserve() final;
  absl::Status Send(const Chunk& chunk, const Payload& from, uint64_t offset) final;
  void Receive(const std::shared_ptr<ReceiveBuffer>& into, uint64_t offset) final;
  void Close() final;
  void Wake() final;
  // Every thread of the sockets listens.
  void ExpectLongCallback() final {}

  // Pings every second from now on, which also keeps a NAT from forgetting the connection. It
  // breaks the channel once the other end has been silent for `patience`. `timer` must outlive
  // the sockets' threads.
  void WatchPeer(Timer& timer, absl::Duration patience);
  // Keeps `what` for as long as the channel exists. Call it before Start.
  void Keep(std::shared_ptr<void> what) { kept_ = std::move(what); }

 protected:
  // What a chunk is being received into.
  struct Arrival {
    Chunk chunk;
    // Null if its bytes are dropped.
    std::shared_ptr<ReceiveBuffer> into;
    uint64_t offset = 0;
    // Why they could not be copied there.
    absl::Status status;
  };

  // Both ends must have the same `window`, in chunks.
  SocketChannel(std::shared_ptr<Socket> socket, size_t chunk_bytes, int window);

  const Socket& socket() const { return *socket_; }

  // One thread at a time sends, and one at a time receives.

  // Gives the host memory that is to follow a chunk's header.
  virtual absl::StatusOr<std::vector<Buffer>> BodyOf(const Payload& from, uint64_t offset,
                                                     uint64_t size) = 0;
  enum class Progress { kNone, kSome, kWhole };
  // Takes what has come of the chunk, without blocking. An error breaks the channel.
  virtual absl::StatusOr<Progress> TakeBody(Arrival& arrival) = 0;

 private:
  // These are for the thread that has set `writing_`.
  void BeginWrite(const Chunk& chunk, std::vector<Buffer> body);
  void ContinueWrite();
  void EndWrite();
  // Sends a header with no chunk, if credit, a ping or its answer is due and nothing else leaves.
  void WriteHeaderIfDue();
  void OnWritable();

  void Read();
  // Each returns false if the reader must wait, and has then seen to it that it will go on.
  absl::StatusOr<bool> ReadHeader();
  bool AwaitDestination();
  absl::StatusOr<bool> ReadBody();
  bool AwaitBytes();

  void CheckPeer(Timer& timer, int patience_seconds);
  // Returns whether it was open.
  bool Shut();
  void Break(const absl::Status& why);

  const std::shared_ptr<Socket> socket_;
  const size_t chunk_bytes_;
  const int window_;
  std::shared_ptr<Listener> listener_;  // Set by Start.
  std::shared_ptr<void> kept_;

  // The writer's.
  Header written_;
  std::vector<Buffer> body_;
  ByteRanges unwritten_;

  // The reader's. Receive sets the destination while the reader waits for it.
  Header read_;
  std::array<char, kAlignment> padding_;
  ByteRanges unread_;
  Arrival arrival_;
  std::atomic<bool> has_destination_ = false;
  std::atomic<int> silent_seconds_ = 0;

  mutable Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  // Reserved, or a write is under way.
  bool writing_ ABSL_GUARDED_BY(mutex_) = false;
  // The write waits for the socket, and belongs to whoever clears this.
  bool blocked_ ABSL_GUARDED_BY(mutex_) = false;
  // The listener has found the channel not ready.
  mutable bool wanted_ ABSL_GUARDED_BY(mutex_) = false;
  // The reader has left, and Receive must bring it back.
  bool parked_ ABSL_GUARDED_BY(mutex_) = false;
  bool ping_due_ ABSL_GUARDED_BY(mutex_) = false;
  bool answer_due_ ABSL_GUARDED_BY(mutex_) = false;
  int unanswered_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
  int credit_owed_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice
