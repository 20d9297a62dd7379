#pragma once

#include <cstdint>
#include <functional>
#include <shared_mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

namespace sluice {

class SliceReader;

// Blobs in any places, addressed as one run of bytes.
class Payload {
 public:
  Payload() = default;
  explicit Payload(std::vector<Buffer> blobs);

  uint64_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  bool on_gpu() const { return on_gpu_; }
  const std::vector<Buffer>& blobs() const { return blobs_; }

  // The parts of blobs that make up a range, which must be inside the payload.
  std::vector<Buffer> Pieces(uint64_t offset, uint64_t size) const;

  // Copies the bytes from `offset` on into all of `to`, which is on the host.
  absl::Status Gather(uint64_t offset, const Buffer& to) const;
  // The reverse.
  absl::Status Scatter(uint64_t offset, const Buffer& from) const;
  absl::Status Scatter(uint64_t offset, uint64_t size, SliceReader& from) const;

  std::vector<Buffer> Release() && { return std::move(blobs_); }

 private:
  absl::Status Exchange(uint64_t offset, const Buffer& flat, bool into_flat) const;

  std::vector<Buffer> blobs_;
  std::vector<uint64_t> ends_;
  bool on_gpu_ = false;
};

// Where the payload of one incoming message goes. Thread-safe.
class Inbox {
 public:
  using Done = std::function<void(absl::StatusOr<std::vector<Buffer>> blobs)>;

  Inbox(std::vector<Buffer> blobs, Done done)
      : payload_(std::move(blobs)),
        size_(payload_.size()),
        on_gpu_(payload_.on_gpu()),
        done_(std::move(done)) {}

  uint64_t size() const { return size_; }
  bool on_gpu() const { return on_gpu_; }

  // Runs `write` unless the inbox is closed. Several may run at once.
  absl::Status Fill(const std::function<absl::Status(const Payload&)>& write);
  // Closes the inbox and calls `done`, unless it is closed already.
  void Finish(const absl::Status& status);
  // Waits for the writes in progress. Afterwards the blobs are left alone.
  void Close();

 private:
  std::shared_mutex mutex_;  // Shared while writing into the blobs.
  Payload payload_;
  const uint64_t size_;
  const bool on_gpu_;
  Done done_;  // Empty once closed.
};

}  // namespace sluice
