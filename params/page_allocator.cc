#include "params/page_allocator.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "core/status.h"
#include "core/text.h"

namespace sluice::params {
namespace {

constexpr size_t kCacheLine = 64;
constexpr size_t kHugePage = 2 * kMiB;

constexpr size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// A page's alignment, which is also the room before it that holds its header. Tiny pages are not
// worth a whole cache line.
constexpr size_t AlignmentOf(size_t bytes) { return bytes >= kKiB ? kCacheLine : 16; }

// The bytes that a page takes with its header.
constexpr size_t FootprintOf(size_t bytes) {
  return AlignmentOf(bytes) + RoundUp(bytes, AlignmentOf(bytes));
}

}  // namespace

PageAllocator::PageAllocator(size_t full_page_bytes, MemoryBudget budget)
    : full_page_bytes_(full_page_bytes), budget_(std::move(budget)) {}

PageAllocator::~PageAllocator() {
  for (const Slab& slab : slabs_) munmap(slab.data, slab.size);
  budget_.Refund(charged_);
}

absl::Status PageAllocator::Reserve(size_t bytes) {
  MutexLock lock(mutex_);
  return ChargeFor(bytes);
}

absl::StatusOr<std::byte*> PageAllocator::Allocate(size_t bytes) {
  ASSIGN_OR_RETURN(std::byte * page,
                   bytes == full_page_bytes_ ? TakeFullPage() : TakeSmallPage(bytes));
  new (&HeaderOf(page)) Header{1, static_cast<uint32_t>(bytes)};
  return page;
}

void PageAllocator::Release(std::byte* page) {
  if (--HeaderOf(page).references > 0) return;
  const size_t bytes = SizeOf(page);
  MutexLock lock(mutex_);
  if (bytes == full_page_bytes_) {
    free_pages_.push_back(page);
  } else {
    heap_bytes_ -= FootprintOf(bytes);
    std::free(page - AlignmentOf(bytes));
  }
}

absl::StatusOr<std::byte*> PageAllocator::TakeFullPage() {
  MutexLock lock(mutex_);
  if (free_pages_.empty()) RETURN_IF_ERROR(AddSlab());
  std::byte* page = free_pages_.back();
  free_pages_.pop_back();
  return page;
}

absl::StatusOr<std::byte*> PageAllocator::TakeSmallPage(size_t bytes) {
  const size_t size = FootprintOf(bytes);
  MutexLock lock(mutex_);
  RETURN_IF_ERROR(ChargeFor(size));
  void* data = std::aligned_alloc(AlignmentOf(bytes), size);
  if (data == nullptr) return ResourceExhausted("cannot allocate ", FormatBytes(size));
  heap_bytes_ += size;
  return static_cast<std::byte*>(data) + AlignmentOf(bytes);
}

absl::Status PageAllocator::AddSlab() {
  const size_t footprint = FootprintOf(full_page_bytes_);
  // At least 16 pages in a large slab keep its unused end small.
  const size_t large = RoundUp(16 * footprint, kHugePage);
  const bool huge = slab_bytes_ >= large;
  const size_t size = huge ? large : std::max<size_t>(footprint, slab_bytes_);
  RETURN_IF_ERROR(ChargeFor(size));
  // The extra address space is for aligning. What stays untouched costs nothing.
  const size_t mapped = size + (huge ? kHugePage : 0);
  void* data = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) return ResourceExhausted("cannot allocate ", FormatBytes(size));
  if (huge) {
    // The last slab is used up by now. Neighbours with the same advice merge, which keeps the
    // process under the kernel's limit on mappings.
    madvise(slabs_.back().data, slabs_.back().size, MADV_HUGEPAGE);
    madvise(data, mapped, growing_in_bulk_ ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  }
  slabs_.push_back({data, mapped});
  slab_bytes_ += size;
  if (huge) {
    size_t space = mapped;
    std::align(kHugePage, size, data, space);
  }
  std::byte* first = static_cast<std::byte*>(data) + AlignmentOf(full_page_bytes_);
  for (size_t i = size / footprint; i-- > 0;) free_pages_.push_back(first + i * footprint);
  return absl::OkStatus();
}

// Leaves a sixteenth of the budget, so that a full server can still train the rows that it has.
absl::Status PageAllocator::ChargeFor(size_t bytes) {
  const uint64_t needed = slab_bytes_ + heap_bytes_ + bytes;
  if (needed <= charged_) return absl::OkStatus();
  const uint64_t more = needed - charged_;
  const uint64_t limit = budget_.limit();
  if (!budget_.Charge(more, /*margin=*/limit / 16).ok()) {
    return ResourceExhausted("the table cannot grow: the server has used ",
                             FormatBytes(limit - budget_.free()), " of ", FormatBytes(limit),
                             "; raise --max-memory, add servers, or let the table evict");
  }
  charged_ = needed;
  return absl::OkStatus();
}

}  // namespace sluice::params
