#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "core/thread/mutex.h"
#include "transport/frame.h"
#include "transport/lane.h"
#include "transport/lane_window.h"
#include "transport/payload.h"
#include "transport/shared_segment.h"

namespace sluice {

// Carries messages, each a head and a payload, between one client and one server. Thread-safe.
//
// Heads and small payloads go in order on the first lane. A large payload is cut into chunks that
// the other lanes take as they fall idle, so small messages never queue behind it, and at most one
// chunk a lane is staged at a time. Until there are other lanes, the first carries chunks too.
// If any lane breaks, the link closes.
class Link : public std::enable_shared_from_this<Link> {
 public:
  static constexpr size_t kMaxLanes = 33;

  // Called with no lock held.
  class Handler {
   public:
    virtual ~Handler() = default;
    // Gets the first lane's frames, in order. For a head, returns where its payload goes, or null
    // to discard the payload.
    virtual std::shared_ptr<Inbox> OnFrame(v1::Frame& frame) = 0;
    // A chunk could not be read from the sender's memory, and its message was abandoned.
    virtual void OnSendFailed(uint64_t message, const absl::Status& why) = 0;
    virtual void OnClosed(const absl::Status& why) = 0;
  };

  struct Options {
    size_t chunk_bytes;
    // Whether the owner of a payload may change it after Abandon, while gRPC still holds a chunk.
    // Then the receiver is made to wait until every chunk has left intact.
    bool seal = false;
    // Incoming messages that may be half-finished at once.
    size_t max_unfinished = SIZE_MAX;
  };

  Link(Options options, std::shared_ptr<Handler> handler)
      : options_(options), handler_(std::move(handler)) {}

  // Starts reading from a lane that has finished its handshake.
  void AddLane(std::shared_ptr<Lane> lane, std::unique_ptr<SharedSegment> segment = nullptr);

  // Queues a message, and never calls the handler. Returns its number if it goes in chunks, or 0.
  absl::StatusOr<uint64_t> Enqueue(v1::Frame& head, std::vector<Buffer> blobs = {});
  // Queues notice that the receiver should drop that message, if it is still incomplete.
  void Abandon(uint64_t message);
  // Starts writing what is queued.
  void Flush();
  // Enqueue and Flush, for a frame with no payload.
  void Send(v1::Frame frame);

  void Close(const absl::Status& why);

  absl::Duration silence() const { return Since(last_heard_.load()); }

 private:
  struct LaneState {
    std::shared_ptr<Lane> lane;
    bool first = false;
    std::unique_ptr<SharedSegment> segment;
    uint64_t slots_read = 0;     // Touched by the lane's one reader.
    uint64_t slots_written = 0;  // Touched by its one writer.

    // Guarded by the link's mutex.
    bool writing = false;
    LaneWindow window = LaneWindow::Fixed(SharedSegment::kSlots);
    uint32_t slots_to_free = 0;
  };
  using LanePtr = std::shared_ptr<LaneState>;

  struct Outgoing {
    uint64_t number = 0;
    Payload payload;
    uint64_t chunks = 0;
    uint64_t taken = 0;
    uint64_t written = 0;
  };

  struct Incoming {
    std::shared_ptr<Inbox> inbox;
    std::vector<bool> seen;
    // Chunks not yet copied, and the seal.
    uint64_t missing = 0;
    bool awaits_seal = false;
  };

  // A lane that stopped reading at a chunk that overtook its head.
  struct Parked {
    LanePtr lane;
    ParsedFrame chunk;
  };

  uint64_t ChunkCount(uint64_t bytes) const {
    return (bytes + options_.chunk_bytes - 1) / options_.chunk_bytes;
  }
  uint64_t ChunkSize(uint64_t bytes, uint64_t index) const {
    return std::min<uint64_t>(options_.chunk_bytes, bytes - index * options_.chunk_bytes);
  }
  std::shared_ptr<Handler> handler();

  // link_send.cc
  bool OwesCredit(const LaneState& lane) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Pump(const LanePtr& lane);
  std::shared_ptr<Outgoing> TakeChunk(LaneState& lane, v1::Frame& frame)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<grpc::ByteBuffer> EncodeChunk(LaneState& lane, const Payload& payload,
                                               v1::Frame& frame) const;
  void FailChunk(LaneState& lane, uint64_t message, const absl::Status& why);
  void OnWritten(const LanePtr& lane, const std::shared_ptr<Outgoing>& message, bool ok);

  // link_receive.cc
  void Read(const LanePtr& lane);
  void Receive(const LanePtr& lane, ParsedFrame parsed);
  absl::Status ReceiveControl(ParsedFrame& parsed);
  absl::Status BeginIncoming(uint64_t number, bool awaits_seal,
                             const std::shared_ptr<Inbox>& inbox);
  absl::Status ReceiveChunk(const LanePtr& lane, ParsedFrame& parsed);
  absl::Status ReceiveSignals(LaneState& lane, const v1::Frame& frame);
  // Counts one chunk, or the seal, and delivers the message after the last.
  void Advance(EventLoop& loop, uint64_t number, const absl::Status& status);

  const Options options_;
  std::atomic<Clock::time_point> last_heard_ = Clock::now();

  Mutex mutex_;
  std::shared_ptr<Handler> handler_ ABSL_GUARDED_BY(mutex_);  // Null once closed.
  std::vector<LanePtr> lanes_ ABSL_GUARDED_BY(mutex_);
  std::deque<grpc::ByteBuffer> control_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::shared_ptr<Outgoing>> outgoing_ ABSL_GUARDED_BY(mutex_);  // Have chunks left.
  std::set<uint64_t> unsealed_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_sent_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, Incoming> incoming_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_received_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<Parked> parked_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
