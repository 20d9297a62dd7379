#include "core/memory/block_pool.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <bit>

#include "core/gpu/gpu.h"
#include "core/memory/memory_budget.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

// Rounds `size` up to one of eight sizes for each power of two, so that similar requests share
// blocks.
size_t BlockSizeFor(size_t size) {
  const size_t step = std::clamp(std::bit_floor(size) / 8, 64 * kKiB, 16 * kMiB);
  return (size + step - 1) / step * step;
}

constexpr size_t kSmallestPage = 4 * kKiB;

bool WantsHugePages(size_t size) { return size >= 4 * kMiB; }

// Adds room for the block's offset (see NextStagger). A large block gets a whole huge page more,
// because the kernel aligns only a mapping of whole huge pages.
size_t MappedSizeFor(size_t size) {
  return size + (WantsHugePages(size) ? 2 * kMiB : kSmallestPage);
}

// The memory that a block of `size` takes once its first `touched` bytes are written.
size_t ResidentSizeFor(size_t size, size_t touched) {
  constexpr size_t kHugePageBytes = 2 * kMiB;
  const size_t huge = (touched + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  return (WantsHugePages(size) && huge <= size ? huge : touched) + 2 * kSmallestPage;
}

// Returns the offset in a page at which the next block starts. Offsets vary because a loop over
// several arrays that all start at the same offset competes for one cache set, and its loads wait
// for unrelated stores.
size_t NextStagger() {
  constexpr size_t kStep = 5 * 256;
  static std::atomic<size_t> blocks = 0;
  return blocks++ * kStep % kSmallestPage;
}

absl::StatusOr<void*> MapPages(size_t size) {
  void* pages = mmap(nullptr, MappedSizeFor(size), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return ResourceExhausted("cannot allocate ", FormatBytes(size));
  if (WantsHugePages(size)) madvise(pages, size, MADV_HUGEPAGE);
  return static_cast<std::byte*>(pages) + NextStagger();
}

void UnmapPages(void* block, size_t size) {
  const size_t stagger = reinterpret_cast<uintptr_t>(block) % kSmallestPage;
  munmap(static_cast<std::byte*>(block) - stagger, MappedSizeFor(size));
}

}  // namespace

BlockPool::Options BlockPool::HostOptions() {
  static const size_t kMaxIdleBytes = std::min<size_t>(kGiB, MemoryBudget::MachineBytes() / 16);
  return {Place::Host(), kMaxIdleBytes, MapPages, UnmapPages};
}

BlockPool& BlockPool::Host() {
  static auto* pool = new BlockPool(HostOptions());
  return *pool;
}

BlockPool& BlockPool::Pinned() {
  static auto* pool = new BlockPool({Place::Pinned(), 512 * kMiB, gpu::AllocatePinned,
                                     [](void* block, size_t) { gpu::FreePinned(block); }});
  return *pool;
}

absl::StatusOr<Buffer> BlockPool::Acquire(size_t size) {
  size_t spare = 0;
  return Acquire(size, SIZE_MAX, spare);
}

absl::StatusOr<Buffer> BlockPool::Acquire(size_t size, size_t most_spare, size_t& spare) {
  if (size > PTRDIFF_MAX) return ResourceExhausted("cannot allocate ", FormatBytes(size));
  Block block{nullptr, BlockSizeFor(std::max<size_t>(size, 1)), size};
  {
    MutexLock lock(mutex_);
    auto& candidates = idle_by_size_[block.size];
    const auto fit = std::find_if(candidates.rbegin(), candidates.rend(), [&](const auto& idle) {
      return std::max(idle->touched, size) - size <= most_spare;
    });
    if (fit != candidates.rend()) {
      block = {(*fit)->data, block.size, std::max((*fit)->touched, size)};
      idle_.erase(*fit);
      candidates.erase(std::next(fit).base());
      idle_bytes_ -= block.size;
      lent_bytes_ += block.size;
    }
  }
  if (block.data == nullptr) {
    ASSIGN_OR_RETURN(block.data, options_.allocate(block.size));
    MutexLock lock(mutex_);
    lent_bytes_ += block.size;
  }
  spare = ResidentSizeFor(block.size, block.touched) - size;
  return Buffer(block.data, size, options_.place,
                std::shared_ptr<void>(block.data, [this, block](void*) { Release(block); }));
}

BlockPool::Usage BlockPool::usage() const {
  MutexLock lock(mutex_);
  return {lent_bytes_, idle_bytes_};
}

void BlockPool::Trim(size_t bytes) {
  if (idle_bytes_ <= bytes) return;
  std::list<Block> surplus;
  {
    MutexLock lock(mutex_);
    TakeSurplus(bytes, surplus);
  }
  for (const Block& old : surplus) options_.free(old.data, old.size);
}

void BlockPool::Release(Block block) {
  std::list<Block> surplus;
  {
    MutexLock lock(mutex_);
    lent_bytes_ -= block.size;
    if (block.size > options_.max_idle_bytes) {
      surplus.push_back(block);
    } else {
      idle_.push_front(block);
      idle_by_size_[block.size].push_back(idle_.begin());
      idle_bytes_ += block.size;
    }
    TakeSurplus(options_.max_idle_bytes, surplus);
  }
  for (const Block& old : surplus) options_.free(old.data, old.size);
}

void BlockPool::TakeSurplus(size_t bytes, std::list<Block>& surplus) {
  while (idle_bytes_ > bytes) {
    idle_by_size_[idle_.back().size].pop_front();
    idle_bytes_ -= idle_.back().size;
    surplus.splice(surplus.end(), idle_, std::prev(idle_.end()));
  }
}

}  // namespace sluice
