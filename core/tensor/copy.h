#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

namespace sluice {

// Copies between buffers of equal size in any places, after the work queued on `stream`, and waits.
absl::Status CopyBytes(const Buffer& to, const Buffer& from, Stream stream);

// The same on the calling thread's own stream: for bytes that no queued kernel still touches.
absl::Status CopySettledBytes(const Buffer& to, const Buffer& from);

// `buffer` itself if it is in host memory, and otherwise a pinned copy: made after the work queued
// on `stream`, or with no stream, of settled bytes.
absl::StatusOr<Buffer> StageOnHost(const Buffer& buffer,
                                   std::optional<Stream> stream = std::nullopt);

}  // namespace sluice
