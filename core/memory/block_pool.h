#pragma once

#include <cstddef>
#include <list>

#include "absl/status/statusor.h"
#include "core/thread/mutex.h"
#include "sluice/buffer.h"

namespace sluice {

// Lends blocks that are slow to get from the system, and keeps returned ones for the next borrower.
// Fresh host pages fault on first touch, and pinning is slower still. Thread-safe.
class BlockPool {
 public:
  struct Options {
    Place place;
    // The blocks idle for longest are freed once the idle ones hold more than this.
    size_t max_idle_bytes;
    absl::StatusOr<void*> (*allocate)(size_t size);
    void (*free)(void* block, size_t size);
  };

  struct Usage {
    size_t lent_bytes = 0;
    size_t idle_bytes = 0;
  };

  // The pools behind Buffer::Allocate. They are never destroyed, so a buffer may drop at any time.
  static BlockPool& Host();
  static BlockPool& Pinned();

  explicit BlockPool(Options options) : options_(options) {}

  // The block returns when its last reference drops, which must be before the pool is destroyed.
  absl::StatusOr<Buffer> Acquire(size_t size);

  Usage usage() const;

 private:
  struct Block {
    void* data;
    size_t size;
  };

  void Release(Block block);

  const Options options_;

  mutable Mutex mutex_;
  std::list<Block> idle_ ABSL_GUARDED_BY(mutex_);  // Most recently returned first.
  Usage usage_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
