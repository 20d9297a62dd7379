#pragma once

#include <optional>

#include "transport/channel/socket_channel.h"

namespace sluice {

// A data channel whose chunks follow their headers on its socket. The kernel reads host memory
// where it is, and writes straight to the destination. A GPU's bytes pass through pinned memory.
class TcpChannel final : public SocketChannel {
 public:
  TcpChannel(std::shared_ptr<Socket> socket, size_t chunk_bytes);

  std::string_view kind() const override { return "TCP"; }

 private:
  absl::StatusOr<std::vector<Buffer>> BodyOf(const Payload& from, uint64_t offset,
                                             uint64_t size) override;
  absl::StatusOr<Progress> TakeBody(Arrival& arrival) override;

  // Reads into the destination, or returns nothing if that takes no more bytes.
  std::optional<absl::StatusOr<bool>> ReadIntoDestination(Arrival& arrival);
  absl::StatusOr<bool> Drop();

  // Of the chunk that is being received. These are empty between chunks.
  uint64_t missing_ = 0;
  ByteRanges destination_;
  Buffer staged_;
};

}  // namespace sluice
