#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "core/thread/mutex.h"
#include "transport/channel/channel.h"
#include "transport/control_lane.h"
#include "transport/message_receiver.h"
#include "transport/message_sender.h"

namespace sluice {

// Either end of a client's connection to one server. It carries messages, each a head and a
// payload. Thread-safe.
//
// Heads and small payloads go in order on the control lane. A large payload is cut into chunks that
// the data channels take as they become ready, so small messages never queue behind it. Until there
// is a channel, the control lane carries chunks too. If the lane or any channel breaks, the link
// closes. A link that has started stays alive until it closes.
//
// Locks are taken in this order: the link's, its MessageSender's, a channel's. The
// MessageReceiver's is never held with another of these.
class Link final : public std::enable_shared_from_this<Link>,
                   private Channel::Listener,
                   private ControlLane::FrameListener {
 public:
  // Besides the control lane.
  static constexpr size_t kMaxChannels = 32;

  // Called with none of the link's locks held.
  class Handler {
   public:
    virtual ~Handler() = default;
    // Gets the control lane's frames other than chunks, in order. For a head, returns where its
    // payload goes, or null to drop the payload.
    virtual std::shared_ptr<ReceiveBuffer> OnFrame(v1::Frame& frame) = 0;
    // Follows that for a frame with no chunks to come, once its payload has been delivered.
    virtual void AfterFrame(const v1::Frame&) {}
    // A chunk could not be read from the sender's memory, and its message was abandoned. Called
    // once for such a message.
    virtual void OnSendFailed(uint64_t message, const absl::Status& why) = 0;
    // Called once. The buffers of unfinished messages are closed by then.
    virtual void OnClosed(const absl::Status& why) = 0;
  };

  struct Options {
    size_t chunk_bytes;
    // Set it if the owner of a payload may change it after Abandon, while a channel still refers to
    // it. The receiver then holds each chunked message back until a seal says that every chunk was
    // sent before any Abandon.
    bool seal = false;
    // Incoming messages that may be half-finished at once.
    size_t max_unfinished = SIZE_MAX;
    // If set, it parses the control lane's frames in place of ParseFrame, each just before the
    // handler gets it. A server uses that to refuse a head for which it has no memory.
    std::function<absl::StatusOr<ParsedFrame>(const grpc::ByteBuffer&)> parse;
    // If set, it hears of changes in the memory of the frames that wait to be written.
    MessageSender::OnBacklog on_backlog;
    // Whether the other end takes messages with smaller chunks than the link's.
    bool fits_chunks = false;
  };

  Link(Options options, std::shared_ptr<Handler> handler);

  // Begins to read and write on the control lane, which is past its Hello. Call it once.
  void Start(std::shared_ptr<Lane> lane);
  // Closes `channel` instead if the link is closed or has kMaxChannels.
  void AddChannel(const std::shared_ptr<Channel>& channel);

  // These four only queue and never call the handler, so the caller may hold its own lock.

  // Returns the message's number if it goes in chunks, and otherwise 0.
  absl::StatusOr<uint64_t> Enqueue(v1::Frame& head, std::vector<Buffer> blobs = {}) {
    return sender_.Enqueue(head, std::move(blobs));
  }
  // The same for a payload that is not there yet. It always goes in chunks, each as soon as all its
  // bytes have been released.
  absl::StatusOr<uint64_t> EnqueueUnfinished(v1::Frame& head, std::vector<Buffer> blobs) {
    return sender_.EnqueueUnfinished(head, std::move(blobs));
  }
  // Each byte of such a message is released once.
  void Release(uint64_t message, uint64_t offset, uint64_t size) {
    sender_.Release(message, offset, size);
  }
  // Sends no more of that message, and has the receiver drop it if it is still incomplete.
  void Abandon(uint64_t message) { sender_.Abandon(message); }

  // Starts writing what is queued.
  void Flush() { sender_.Flush(); }
  // Enqueue and Flush, for a frame with no payload.
  void Send(v1::Frame frame);

  void Close(const absl::Status& why);

  // One for each data channel.
  std::vector<std::string_view> ChannelKinds();

  // The time since anything came from the other end.
  absl::Duration silence() const { return Since(last_heard_.load()); }

 private:
  void OnReady(Channel& channel) override { sender_.SendNext(channel); }
  void OnChunkSent(const Chunk& chunk) override { sender_.OnChunkSent(chunk); }
  void OnChunk(const std::shared_ptr<Channel>& channel, const Chunk& chunk) override;
  void OnChunkReceived(Channel& channel, const Chunk& chunk, const absl::Status& status) override;
  void OnHeard() override { last_heard_ = Clock::now(); }
  void OnBroken(const absl::Status& why) override { Close(why); }
  absl::StatusOr<ParsedFrame> Parse(const grpc::ByteBuffer& bytes) override {
    return parse_ ? parse_(bytes) : ParseFrame(bytes);
  }
  absl::Status OnFrame(ControlLane& lane, ParsedFrame& parsed) override;

  std::shared_ptr<Channel::Listener> AsListener();
  std::shared_ptr<Handler> handler();

  const size_t chunk_bytes_;
  const decltype(Options::parse) parse_;
  MessageSender sender_;
  MessageReceiver receiver_;
  std::atomic<Clock::time_point> last_heard_ = Clock::now();
  std::atomic<const Channel*> control_ = nullptr;  // Only compared.

  Mutex mutex_;
  std::shared_ptr<Handler> handler_ ABSL_GUARDED_BY(mutex_);  // Null once closed.
  std::shared_ptr<Channel> control_lane_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Channel>> channels_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
