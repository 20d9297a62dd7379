#pragma once

#include <cstdint>
#include <functional>
#include <shared_mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

namespace sluice {

class SliceReader;

// The bytes of a message: blobs in host or GPU memory, addressed as if they were one array.
class Payload {
 public:
  Payload() = default;
  explicit Payload(std::vector<Buffer> blobs);

  uint64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  bool on_gpu() const { return on_gpu_; }
  const std::vector<Buffer>& blobs() const { return blobs_; }

  // The parts of blobs that make up a range, which must be inside the payload.
  std::vector<Buffer> Pieces(uint64_t offset, uint64_t size) const;
  size_t CountPieces(uint64_t offset, uint64_t size) const;

  // Copies the bytes from `offset` on into all of `to`, which is on the host.
  absl::Status Gather(uint64_t offset, const Buffer& to) const;
  // A copy of a range in new host memory, which is pinned if any blob is on a GPU.
  absl::StatusOr<Buffer> CopyToHost(uint64_t offset, uint64_t size) const;
  // Copies `from`, or its next `size` bytes, into the payload at `offset`.
  absl::Status Scatter(uint64_t offset, const Buffer& from) const;
  absl::Status Scatter(uint64_t offset, uint64_t size, SliceReader& from) const;

  // Says that each range is used just before or after it is copied, however large the whole is.
  void KeepInCache() { stays_in_cache_ = true; }

  std::vector<Buffer> Release() && { return std::move(blobs_); }

 private:
  // Calls visit(blob, piece) for each part of a range. The piece has no reference to its bytes.
  template <typename Visit>
  void ForEachPiece(uint64_t offset, uint64_t size, const Visit& visit) const;
  absl::Status Copy(uint64_t offset, const Buffer& flat, bool into_flat) const;
  bool is_uncached() const;

  std::vector<Buffer> blobs_;
  std::vector<uint64_t> ends_;
  bool on_gpu_ = false;
  bool stays_in_cache_ = false;
};

// The memory that the payload of one incoming message goes to, and the callback for its end. The
// callback runs at most once, and only when nothing writes to the memory any more. Thread-safe.
class ReceiveBuffer {
 public:
  using Done = std::function<void(absl::StatusOr<std::vector<Buffer>> blobs)>;

  ReceiveBuffer(std::vector<Buffer> blobs, Done done)
      : payload_(std::move(blobs)),
        size_(payload_.size()),
        on_gpu_(payload_.on_gpu()),
        done_(std::move(done)) {}

  uint64_t size() const { return size_; }
  bool on_gpu() const { return on_gpu_; }

  // Has `observer` told of each range that a chunk has filled, before `done` runs. It will read the
  // range at once, so the bytes are left in the cache. Call it before the first chunk.
  void Observe(std::function<void(uint64_t offset, uint64_t size)> observer);
  void NoteFilled(uint64_t offset, uint64_t size);

  // Runs `write` unless the buffer is closed. Several may run at once.
  absl::Status Fill(const std::function<absl::Status(const Payload&)>& write);
  // Copies the rest of `from`, which must fit, to `offset`, unless the buffer is closed.
  absl::Status Fill(uint64_t offset, SliceReader& from);
  // Closes the buffer and calls `done`, unless it is closed already.
  void Finish(const absl::Status& status);
  // Waits for the writes in progress, and drops `done` uncalled. Afterwards the blobs are left
  // alone.
  void Close();

 private:
  std::shared_mutex mutex_;  // Shared while writing into the blobs.
  Payload payload_;
  const uint64_t size_;
  const bool on_gpu_;
  Done done_;                                                     // Empty once closed.
  std::function<void(uint64_t offset, uint64_t size)> observer_;  // Likewise.
};

}  // namespace sluice
