#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

namespace sluice {

// A slice over the bytes of a host or pinned buffer, without a copy. It holds a reference to them
// until gRPC drops it, whether the call succeeds, fails or is cancelled.
grpc::Slice SliceOf(Buffer host_or_pinned);

// A cursor over a message, however it is cut into slices. It keeps the slices alive. Copies are
// cheap and move independently. A read that fails leaves the position unspecified.
class SliceReader {
 public:
  SliceReader() = default;
  // An unset buffer reads as empty.
  explicit SliceReader(const grpc::ByteBuffer& message);

  size_t remaining() const { return remaining_; }

  // These return false if the message ends first. ReadVarint also refuses more than ten bytes.
  bool ReadVarint(uint64_t& value);
  bool Read(void* to, size_t size);
  bool Skip(size_t size);
  // Moves the next `size` bytes into a reader of their own.
  bool Split(size_t size, SliceReader& part);

  // Fills `to`, in any place, with the next bytes. A GPU copy passes through pinned pieces of
  // bounded size and has finished on return. No queued kernel may still touch `to`.
  // `uncached` is for host memory that nobody will read soon; see StreamCopy.
  absl::Status ReadInto(const Buffer& to, bool uncached = false);

 private:
  // Calls visit(data, size) on each run of the next `size` bytes, and moves past them.
  template <typename Visit>
  bool Consume(size_t size, Visit visit);
  absl::Status ReadIntoGpu(const Buffer& to);

  std::shared_ptr<const std::vector<grpc::Slice>> slices_;
  size_t index_ = 0;
  size_t offset_ = 0;  // In slice `index_`.
  size_t remaining_ = 0;
};

}  // namespace sluice
