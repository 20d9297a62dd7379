#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"
#include "sluice/tensor.h"

namespace sluice {

// Copies between buffers of equal size in any places, after the work queued on `stream`, and waits.
absl::Status CopyBytes(const Buffer& to, const Buffer& from, Stream stream);

// Copies on the calling thread's own stream, so that the copy does not queue behind kernels. The
// bytes must be settled, which means that no queued kernel still reads or writes them.
absl::Status CopySettledBytes(const Buffer& to, const Buffer& from);

// Returns `buffer` itself if it is in host memory, and otherwise a copy in pinned memory. The copy
// is made after the work queued on `stream`. Without a stream, the bytes must be settled.
absl::StatusOr<Buffer> StageOnHost(const Buffer& buffer,
                                   std::optional<Stream> stream = std::nullopt);

enum class HostCopy : uint8_t {
  // The copy is in ordinary memory, and follows the work queued on the default stream.
  kAfterDefaultStream,
  // The copy is in pinned memory, and waits for no kernel, so the bytes must be settled.
  kStaged,
};

// Returns `tensor` itself if it is in host memory, and otherwise a finished copy there.
absl::StatusOr<LoDTensor> ToHost(const LoDTensor& tensor,
                                 HostCopy copy = HostCopy::kAfterDefaultStream);

}  // namespace sluice
