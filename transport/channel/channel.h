#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "transport/payload.h"

namespace sluice {

// Says which piece of which message a channel carries. It never holds an address. The receiver
// checks all of it against the message before it names a place for the bytes.
struct Chunk {
  // Counts the chunked messages of one direction of a link, from 1.
  uint64_t message = 0;
  // The position in the payload, in units of the message's chunk size.
  uint64_t index = 0;
  uint64_t size = 0;
};

// Either end of a data channel: it sends a range of a payload, and receives each range into the
// place that its listener names. Chunks arrive in the order sent. Thread-safe.
//
// A new kind of channel implements this class, is chosen in handshake.cc, and is added to the list
// in tests/transport/channel_test.cc.
class Channel {
 public:
  // Called on the channel's threads, or inside Send or Receive, with none of its locks held.
  class Listener {
   public:
    virtual ~Listener() = default;

    // TryReserve may succeed now.
    virtual void OnReady(Channel& channel) = 0;
    // The channel has read the whole chunk from its payload, so a later change to the payload
    // cannot reach the other end. Called once for each Send, unless the channel ends first.
    virtual void OnChunkSent(const Chunk& chunk) = 0;

    // The next chunk is there. The listener calls Receive, now or later, or closes the channel.
    virtual void OnChunk(const std::shared_ptr<Channel>& channel, const Chunk& chunk) = 0;
    // The chunk is in its place, or could not be copied there. Called once for each Receive that
    // has a destination.
    virtual void OnChunkReceived(Channel& channel, const Chunk& chunk,
                                 const absl::Status& status) = 0;

    // Something came from the other end, so it is alive.
    virtual void OnHeard() = 0;
    // The channel has closed itself. Called at most once, and not for a break that follows Close.
    virtual void OnBroken(const absl::Status& why) = 0;
  };

  virtual ~Channel() = default;

  // Begins to receive. The channel keeps `listener` for as long as it exists.
  //
  // This and the next two never call the listener, so the caller may hold its own lock.
  virtual void Start(std::shared_ptr<Listener> listener) = 0;
  // Whether the channel could take a chunk: none is being sent, and the receiver has room.
  virtual bool ready() const = 0;
  // If it is ready, reserves the channel for one Send, which must follow.
  virtual bool TryReserve() = 0;

  // Sends the `chunk.size` bytes at `offset` of `from`, and keeps references to what it still
  // needs of them. If they cannot be read, it fails, sends nothing, and stays usable.
  virtual absl::Status Send(const Chunk& chunk, const Payload& from, uint64_t offset) = 0;

  // Answers OnChunk: the bytes go to `offset` of `into`, where they must fit, or are dropped if
  // `into` is null. No other chunk is announced before.
  virtual void Receive(const std::shared_ptr<ReceiveBuffer>& into, uint64_t offset) = 0;

  // Breaks the channel for the other end too. Callbacks that have begun may still run.
  virtual void Close() = 0;

  // Has one of the channel's own threads call OnReady soon.
  virtual void Wake() = 0;
  // Says that the callback which is running may take long, so another thread should listen.
  virtual void ExpectLongCallback() = 0;

  // For people, such as "TCP".
  virtual std::string_view kind() const = 0;
};

}  // namespace sluice
