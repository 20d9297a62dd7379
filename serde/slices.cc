#include "serde/slices.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/gpu/gpu.h"
#include "core/memory/stream_copy.h"
#include "core/status.h"

namespace sluice {
namespace {

constexpr size_t kPinnedPieceBytes = 2 * kMiB;

}  // namespace

grpc::Slice SliceOf(Buffer host_or_pinned) {
  if (host_or_pinned.size() == 0) return {};
  auto* held = new Buffer(std::move(host_or_pinned));
  return {held->data(), held->size(), [](void* buffer) { delete static_cast<Buffer*>(buffer); },
          held};
}

SliceReader::SliceReader(const grpc::ByteBuffer& message) {
  auto slices = std::make_shared<std::vector<grpc::Slice>>();
  if (!message.Dump(slices.get()).ok()) return;
  for (const grpc::Slice& slice : *slices) remaining_ += slice.size();
  slices_ = std::move(slices);
}

template <typename Visit>
bool SliceReader::Consume(size_t size, Visit visit) {
  if (size > remaining_) return false;
  remaining_ -= size;
  while (size > 0) {
    const grpc::Slice& slice = (*slices_)[index_];
    const size_t run = std::min(size, slice.size() - offset_);
    if (run > 0) visit(slice.begin() + offset_, run);
    size -= run;
    offset_ += run;
    if (offset_ == slice.size()) {
      ++index_;
      offset_ = 0;
    }
  }
  return true;
}

bool SliceReader::ReadVarint(uint64_t& value) {
  // Most numbers are tags and short lengths, which take one byte.
  if (remaining_ > 0) {
    const grpc::Slice& slice = (*slices_)[index_];
    if (offset_ + 1 < slice.size() && slice.begin()[offset_] < 0x80) {
      value = slice.begin()[offset_++];
      --remaining_;
      return true;
    }
  }
  value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    uint8_t byte = 0;
    if (!Consume(1, [&](const uint8_t* data, size_t) { byte = *data; })) return false;
    value |= static_cast<uint64_t>(byte & 0x7f) << shift;
    if (byte < 0x80) return true;
  }
  return false;
}

bool SliceReader::Read(void* to, size_t size) {
  return Consume(size, [next = static_cast<uint8_t*>(to)](const uint8_t* data, size_t run) mutable {
    std::memcpy(next, data, run);
    next += run;
  });
}

bool SliceReader::Skip(size_t size) {
  return Consume(size, [](const uint8_t*, size_t) {});
}

bool SliceReader::Split(size_t size, SliceReader& part) {
  if (size > remaining_) return false;
  part = *this;
  part.remaining_ = size;
  return Skip(size);
}

absl::Status SliceReader::ReadInto(const Buffer& to, bool uncached) {
  if (to.size() > remaining_) {
    return InvalidArgument("the message has ", remaining_, " bytes left, but ", to.size(),
                           " are needed");
  }
  if (to.size() > 0 && to.place().is_cuda()) return ReadIntoGpu(to);
  Consume(to.size(), [next = to.data(), uncached](const uint8_t* data, size_t run) mutable {
    uncached ? StreamCopy(next, data, run) : static_cast<void>(std::memcpy(next, data, run));
    next += run;
  });
  return absl::OkStatus();
}

// Two pinned pieces take turns: the CPU fills one while the GPU reads the other.
absl::Status SliceReader::ReadIntoGpu(const Buffer& to) {
  const int device = to.place().device;
  const size_t piece_bytes = std::min(to.size(), kPinnedPieceBytes);
  ASSIGN_OR_RETURN(const Stream stream, gpu::ThreadStream(device));
  std::array<Buffer, 2> pieces;
  for (size_t i = 0; i < pieces.size() && i * piece_bytes < to.size(); ++i) {
    ASSIGN_OR_RETURN(pieces[i], Buffer::Allocate(piece_bytes, Place::Pinned()));
  }
  absl::Status status;
  for (size_t done = 0; done < to.size() && status.ok(); done += piece_bytes) {
    const Buffer& piece = pieces[done / piece_bytes % pieces.size()];
    const size_t size = std::min(piece_bytes, to.size() - done);
    Read(piece.data(), size);
    if (done > 0) status = gpu::Synchronize(device, stream);
    status.Update(gpu::CopyAsync(device, to.data() + done, piece.data(), size, stream));
  }
  // This waits after an error too, because a piece must not return to the pool while the GPU reads
  // it.
  status.Update(gpu::Synchronize(device, stream));
  return status;
}

}  // namespace sluice
