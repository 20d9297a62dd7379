#include "transport/byte_ranges.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "core/status.h"

namespace sluice {

void ByteRanges::Add(void* data, size_t size) {
  if (size > 0) ranges_.push_back({data, size});
  remaining_ += size;
}

void ByteRanges::Clear() {
  ranges_.clear();
  next_ = remaining_ = 0;
}

absl::StatusOr<bool> ByteRanges::ReadFrom(const Socket& socket) { return Move(socket, false); }

absl::StatusOr<bool> ByteRanges::WriteTo(const Socket& socket) { return Move(socket, true); }

absl::StatusOr<bool> ByteRanges::Move(const Socket& socket, bool writes) {
  msghdr message = {.msg_iov = ranges_.data() + next_,
                    .msg_iovlen = std::min<size_t>(ranges_.size() - next_, IOV_MAX)};
  const ssize_t moved =
      writes ? sendmsg(socket.fd(), &message, MSG_NOSIGNAL) : recvmsg(socket.fd(), &message, 0);
  if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  if (moved <= 0) return Unavailable("the connection broke");
  socket.GiveWayToSmallCalls();
  remaining_ -= moved;
  for (size_t left = moved; left > 0;) {
    iovec& range = ranges_[next_];
    const size_t taken = std::min(left, range.iov_len);
    range = {static_cast<std::byte*>(range.iov_base) + taken, range.iov_len - taken};
    left -= taken;
    if (range.iov_len == 0) ++next_;
  }
  return true;
}

}  // namespace sluice
