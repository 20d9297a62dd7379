#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "core/thread/mutex.h"
#include "transport/channel/channel.h"

namespace sluice {

// The receiving half of a Link. It puts chunked messages together: it checks each chunk against its
// message's head, tells the channel where the bytes go, and finishes the message's ReceiveBuffer
// when all chunks and the seal have come. Thread-safe.
//
// An error from a method means that the peer has broken the protocol, and the link must close.
class MessageReceiver {
 public:
  // See Link::Options.
  MessageReceiver(size_t chunk_bytes, size_t max_unfinished)
      : chunk_bytes_(chunk_bytes), max_unfinished_(max_unfinished) {}

  // The head of a chunked message has come. With a null `buffer`, its chunks are dropped.
  // `chunk_bytes` is 0 for the link's.
  absl::Status Begin(uint64_t message, uint64_t chunk_bytes, bool awaits_seal,
                     const std::shared_ptr<ReceiveBuffer>& buffer);

  // Has `channel` receive the chunk. Heads come on the control lane, so a chunk on another lane
  // `may_overtake` its head; its channel then waits for Begin.
  absl::Status OnChunk(const std::shared_ptr<Channel>& channel, const Chunk& chunk,
                       bool may_overtake);

  // `channel` is the one whose thread calls.
  void OnChunkReceived(Channel& channel, const Chunk& chunk, const absl::Status& status);
  void OnSeal(Channel& channel, uint64_t message);
  void OnAbandon(uint64_t message);

  // Closes the buffers of the unfinished messages, and takes no more.
  void Close();

 private:
  struct Incoming {
    std::shared_ptr<ReceiveBuffer> buffer;
    uint64_t chunk_bytes = 0;
    std::vector<bool> seen;
    uint64_t missing = 0;  // The chunks not yet copied, and the seal if there is to be one.
    bool awaits_seal = false;
  };

  // A chunk that has overtaken its head.
  struct EarlyChunk {
    std::shared_ptr<Channel> channel;
    Chunk chunk;
  };

  // Counts one chunk or the seal, and finishes the message after the last or after an error.
  void CountPart(Channel& channel, uint64_t message, const absl::Status& status);

  const size_t chunk_bytes_;
  const size_t max_unfinished_;

  Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::map<uint64_t, Incoming> incoming_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_message_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<EarlyChunk> early_ ABSL_GUARDED_BY(mutex_);  // At most one for each channel.
};

}  // namespace sluice
