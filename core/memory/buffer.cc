#include "sluice/buffer.h"

#include <algorithm>

#include "core/gpu/gpu.h"
#include "core/memory/block_pool.h"
#include "core/status.h"

namespace sluice {

absl::StatusOr<Buffer> Buffer::Allocate(size_t size, Place place) {
  if (size == 0) return Buffer(nullptr, 0, place, nullptr);
  if (place.is_cuda()) {
    ASSIGN_OR_RETURN(void* data, gpu::Allocate(place.device, size));
    return Buffer(data, size, place,
                  std::shared_ptr<void>(data, [place](void* p) { gpu::Free(place.device, p); }));
  }
  if (place.kind == Place::Kind::kPinned) return BlockPool::Pinned().Acquire(size);
  if (size >= BlockPool::kSmallestHostBytes) return BlockPool::Host().Acquire(size);
  auto* data = new std::byte[size];
  return Buffer(data, size, place, std::shared_ptr<std::byte[]>(data));
}

bool Buffer::unique() const {
  if (owner_.use_count() != 1) return false;
  // use_count() is a relaxed load. Taking and dropping a reference orders the caller's writes after
  // the reads of whoever dropped theirs last.
  std::shared_ptr<void>(owner_).reset();
  return true;
}

}  // namespace sluice
