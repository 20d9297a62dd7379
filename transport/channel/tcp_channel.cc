#include "transport/channel/tcp_channel.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "core/status.h"

namespace sluice {
namespace {

// More than the kernel buffers, so that TCP's own window is the one that counts.
int WindowFor(size_t chunk_bytes) {
  return static_cast<int>(std::clamp<size_t>(32 * kMiB / chunk_bytes, 4, 256));
}

}  // namespace

TcpChannel::TcpChannel(std::shared_ptr<Socket> socket, size_t chunk_bytes)
    : SocketChannel(std::move(socket), chunk_bytes, WindowFor(chunk_bytes)) {
  // Bytes that wait in the kernel fall out of the cache, and keep their chunk from an idle channel.
  const int unsent = 512 * kKiB;
  setsockopt(this->socket().fd(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &unsent, sizeof unsent);
}

absl::StatusOr<std::vector<Buffer>> TcpChannel::BodyOf(const Payload& from, uint64_t offset,
                                                       uint64_t size) {
  if (!from.on_gpu()) return from.Pieces(offset, size);
  ASSIGN_OR_RETURN(Buffer copy, from.CopyToHost(offset, size));
  return std::vector<Buffer>{std::move(copy)};
}

absl::StatusOr<SocketChannel::Progress> TcpChannel::TakeBody(Arrival& arrival) {
  if (missing_ == 0) missing_ = arrival.chunk.size;
  std::optional<absl::StatusOr<bool>> moved = ReadIntoDestination(arrival);
  if (!moved) moved = Drop();
  RETURN_IF_ERROR(moved->status());
  if (missing_ > 0) return **moved ? Progress::kSome : Progress::kNone;
  destination_.Clear();
  if (const Buffer staged = std::exchange(staged_, {}); staged.size() > 0) {
    arrival.status = arrival.into->Fill(
        [&](const Payload& payload) { return payload.Scatter(arrival.offset, staged); });
  }
  return Progress::kWhole;
}

// The destination is open only for each read, so that whoever closes it need not wait for the peer.
std::optional<absl::StatusOr<bool>> TcpChannel::ReadIntoDestination(Arrival& arrival) {
  std::optional<absl::StatusOr<bool>> moved;
  if (arrival.into == nullptr || !arrival.status.ok()) return moved;
  arrival.status = arrival.into->Fill([&](const Payload& payload) -> absl::Status {
    if (destination_.done() && payload.on_gpu()) {
      ASSIGN_OR_RETURN(staged_, Buffer::Allocate(missing_, Place::Pinned()));
      destination_.Add(staged_.data(), missing_);
    } else if (destination_.done()) {
      for (const Buffer& piece : payload.Pieces(arrival.offset, missing_))
        destination_.Add(piece.data(), piece.size());
    }
    moved = destination_.ReadFrom(socket());
    missing_ = destination_.remaining();
    return absl::OkStatus();
  });
  return moved;
}

absl::StatusOr<bool> TcpChannel::Drop() {
  std::array<std::byte, 32 * kKiB> bin;
  const size_t size = std::min<size_t>(missing_, bin.size());
  ByteRanges dropped;
  dropped.Add(bin.data(), size);
  absl::StatusOr<bool> moved = dropped.ReadFrom(socket());
  missing_ -= size - dropped.remaining();
  return moved;
}

}  // namespace sluice
