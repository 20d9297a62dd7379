#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <list>
#include <map>

#include "absl/status/statusor.h"
#include "core/thread/mutex.h"
#include "sluice/buffer.h"

namespace sluice {

// Lends blocks that are slow to get from the system, and keeps returned ones for the next borrower.
// Fresh host pages fault on first touch, and pinning is slower still. Thread-safe.
class BlockPool {
 public:
  // Smaller host buffers come from the heap.
  static constexpr size_t kSmallestHostBytes = 64 * kKiB;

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

  // Those of Host(), for another pool of the same kind.
  static Options HostOptions();

  explicit BlockPool(Options options) : options_(options) {}
  ~BlockPool() { Trim(0); }

  // The block returns when its last reference drops, which must be before the pool is destroyed.
  absl::StatusOr<Buffer> Acquire(size_t size);
  // The same, but passes over idle blocks in which earlier borrowers have touched more than
  // `most_spare` bytes beyond `size`. Sets `spare` to what the block may hold beyond `size`.
  absl::StatusOr<Buffer> Acquire(size_t size, size_t most_spare, size_t& spare);

  // Frees the blocks idle for longest until the rest hold at most `bytes`. If they do already, it
  // takes no lock.
  void Trim(size_t bytes);

  Usage usage() const;

 private:
  struct Block {
    void* data;
    size_t size;
    size_t touched;  // The most that it was ever lent for.
  };

  void Release(Block block);
  // Moves idle blocks to `surplus` until the rest hold at most `bytes`.
  void TakeSurplus(size_t bytes, std::list<Block>& surplus) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;

  std::atomic<size_t> idle_bytes_ = 0;  // Changes under the lock.

  mutable Mutex mutex_;
  std::list<Block> idle_ ABSL_GUARDED_BY(mutex_);  // Most recently returned first.
  // The same by size, most recently returned last.
  std::map<size_t, std::deque<std::list<Block>::iterator>> idle_by_size_ ABSL_GUARDED_BY(mutex_);
  size_t lent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice
