#pragma once

#include "core/status.h"
#include "core/tensor/copy.h"

// These help to bring GPU buffers to the host and back.
namespace sluice::collective {

// Returns `buffer` itself if it is in host memory, and otherwise new pinned memory of its size.
inline absl::StatusOr<Buffer> HostSpaceFor(const Buffer& buffer) {
  if (!buffer.place().is_cuda()) return buffer;
  return Buffer::Allocate(buffer.size(), Place::Pinned());
}

// Copies after the work queued on `stream`, and waits. Does nothing if the two are the same bytes.
inline absl::Status Transfer(const Buffer& to, const Buffer& from, Stream stream) {
  return to.data() == from.data() ? absl::OkStatus() : CopyBytes(to, from, stream);
}

}  // namespace sluice::collective
