#include "transport/payload.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "core/gpu/gpu.h"
#include "core/memory/stream_copy.h"
#include "core/status.h"
#include "serde/slices.h"

namespace sluice {
namespace {

// A payload this large has left the cache by the time that anyone reads it.
constexpr uint64_t kUncachedBytes = 16 * kMiB;

}  // namespace

Payload::Payload(std::vector<Buffer> blobs) : blobs_(std::move(blobs)) {
  ends_.reserve(blobs_.size());
  for (const Buffer& blob : blobs_) {
    ends_.push_back(size() + blob.size());
    on_gpu_ |= blob.place().is_cuda();
  }
}

bool Payload::is_uncached() const { return size() >= kUncachedBytes && !stays_in_cache_; }

template <typename Visit>
void Payload::ForEachPiece(uint64_t offset, uint64_t size, const Visit& visit) const {
  const uint64_t end = offset + size;
  size_t i = std::upper_bound(ends_.begin(), ends_.end(), offset) - ends_.begin();
  for (; offset < end; ++i) {
    const uint64_t stop = std::min(end, ends_[i]);
    if (stop == offset) continue;
    const Buffer& blob = blobs_[i];
    visit(blob, Buffer(blob.data() + blob.size() - (ends_[i] - offset), stop - offset, blob.place(),
                       nullptr));
    offset = stop;
  }
}

std::vector<Buffer> Payload::Pieces(uint64_t offset, uint64_t size) const {
  std::vector<Buffer> pieces;
  ForEachPiece(offset, size, [&](const Buffer& blob, const Buffer& piece) {
    pieces.push_back(blob.Slice(piece.data() - blob.data(), piece.size()));
  });
  return pieces;
}

size_t Payload::CountPieces(uint64_t offset, uint64_t size) const {
  size_t count = 0;
  ForEachPiece(offset, size, [&](const Buffer&, const Buffer&) { ++count; });
  return count;
}

absl::Status Payload::Gather(uint64_t offset, const Buffer& to) const {
  return Copy(offset, to, true);
}

absl::StatusOr<Buffer> Payload::CopyToHost(uint64_t offset, uint64_t size) const {
  ASSIGN_OR_RETURN(Buffer copy, Buffer::Allocate(size, on_gpu_ ? Place::Pinned() : Place::Host()));
  RETURN_IF_ERROR(Gather(offset, copy));
  return copy;
}

absl::Status Payload::Scatter(uint64_t offset, const Buffer& from) const {
  return Copy(offset, from, false);
}

absl::Status Payload::Scatter(uint64_t offset, uint64_t size, SliceReader& from) const {
  if (on_gpu_ && CountPieces(offset, size) > 1) {
    // One staging buffer lets the pieces share one wait for the GPU.
    ASSIGN_OR_RETURN(const Buffer staged, Buffer::Allocate(size, Place::Pinned()));
    RETURN_IF_ERROR(from.ReadInto(staged));
    return Scatter(offset, staged);
  }
  absl::Status status;
  ForEachPiece(offset, size, [&](const Buffer&, const Buffer& piece) {
    if (status.ok()) status = from.ReadInto(piece, is_uncached());
  });
  return status;
}

absl::Status Payload::Copy(uint64_t offset, const Buffer& flat, bool into_flat) const {
  std::vector<std::pair<int, Stream>> used;
  auto copy = [&](const Buffer& piece, std::byte* other) -> absl::Status {
    std::byte* to = into_flat ? other : piece.data();
    const std::byte* from = into_flat ? piece.data() : other;
    if (!piece.place().is_cuda()) {
      if (!is_uncached()) {
        std::memcpy(to, from, piece.size());
      } else if (into_flat) {
        CopyFromUncached(to, from, piece.size());
      } else {
        StreamCopy(to, from, piece.size());
      }
      return absl::OkStatus();
    }
    const int device = piece.place().device;
    if (used.empty() || used.back().first != device) {
      ASSIGN_OR_RETURN(Stream stream, gpu::ThreadStream(device));
      used.emplace_back(device, stream);
    }
    return gpu::CopyAsync(device, to, from, piece.size(), used.back().second);
  };
  absl::Status status;
  std::byte* next = flat.data();
  ForEachPiece(offset, flat.size(), [&](const Buffer&, const Buffer& piece) {
    status.Update(copy(piece, next));
    next += piece.size();
  });
  for (const auto& [device, stream] : used) status.Update(gpu::Synchronize(device, stream));
  return status;
}

void ReceiveBuffer::Observe(std::function<void(uint64_t, uint64_t)> observer) {
  observer_ = std::move(observer);
  payload_.KeepInCache();
}

// The observer may send on the link, which may break and close this buffer, so it runs unlocked.
void ReceiveBuffer::NoteFilled(uint64_t offset, uint64_t size) {
  std::shared_lock lock(mutex_);
  const auto observer = observer_;
  lock.unlock();
  if (observer) observer(offset, size);
}

absl::Status ReceiveBuffer::Fill(const std::function<absl::Status(const Payload&)>& write) {
  const std::shared_lock lock(mutex_);
  return done_ ? write(payload_) : absl::OkStatus();
}

absl::Status ReceiveBuffer::Fill(uint64_t offset, SliceReader& from) {
  return Fill(
      [&](const Payload& payload) { return payload.Scatter(offset, from.remaining(), from); });
}

void ReceiveBuffer::Finish(const absl::Status& status) {
  std::unique_lock lock(mutex_);
  const Done done = std::exchange(done_, nullptr);
  std::vector<Buffer> blobs = std::move(payload_).Release();
  auto observer = std::exchange(observer_, nullptr);
  lock.unlock();
  // It holds the blobs too.
  observer = nullptr;
  if (!done) return;
  if (status.ok()) {
    done(std::move(blobs));
  } else {
    done(status);
  }
}

void ReceiveBuffer::Close() {
  std::unique_lock lock(mutex_);
  const Done done = std::exchange(done_, nullptr);
  const Payload payload = std::move(payload_);
  const auto observer = std::exchange(observer_, nullptr);
  lock.unlock();
}

}  // namespace sluice
