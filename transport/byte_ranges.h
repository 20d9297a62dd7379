#pragma once

#include <sys/uio.h>

#include <vector>

#include "absl/status/statusor.h"
#include "transport/socket_threads.h"

namespace sluice {

// Memory that a socket reads or writes a little at a time.
class ByteRanges {
 public:
  void Add(void* data, size_t size);
  bool done() const { return next_ == ranges_.size(); }
  void Clear();

  // These move as much as they can without blocking, and fail once the connection has ended. They
  // return whether anything moved.
  absl::StatusOr<bool> ReadFrom(const Socket& socket);
  absl::StatusOr<bool> WriteTo(const Socket& socket);

  size_t remaining() const { return remaining_; }

 private:
  absl::StatusOr<bool> Move(const Socket& socket, bool writes);

  std::vector<iovec> ranges_;
  size_t next_ = 0;
  size_t remaining_ = 0;
};

}  // namespace sluice
