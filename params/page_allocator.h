#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/memory/memory_budget.h"
#include "core/thread/mutex.h"

namespace sluice::params {

// Lends reference-counted pages to all the shards of one table. Thread-safe. Every page must be
// released before the allocator is destroyed.
//
// Full pages are cut from slabs, which grow to the size of a huge page. Smaller pages, which keep a
// small table small, come from the heap. The budget is charged for the most that the allocator has
// ever held, so the memory of a released page stays available to this table.
class PageAllocator {
 public:
  PageAllocator(size_t full_page_bytes, MemoryBudget budget);
  PageAllocator(const PageAllocator&) = delete;
  PageAllocator& operator=(const PageAllocator&) = delete;
  ~PageAllocator();

  // Charges the budget now for the first `bytes` of pages.
  absl::Status Reserve(size_t bytes);

  // Returns an uninitialised page with one reference. Requires at most a full page's bytes. Fails
  // rather than take the last sixteenth of the budget.
  absl::StatusOr<std::byte*> Allocate(size_t bytes);
  static void AddReference(std::byte* page) { ++HeaderOf(page).references; }
  void Release(std::byte* page);

  static size_t SizeOf(std::byte* page) { return HeaderOf(page).bytes; }
  static bool HasOneReference(std::byte* page) { return HeaderOf(page).references == 1; }
  // Starts loading the page's reference count.
  static void Prefetch(std::byte* page) { __builtin_prefetch(&HeaderOf(page), 1); }

  // The first touch of a huge page takes up to milliseconds, which only a call that adds many rows
  // can afford. Otherwise slabs start on small pages, and the kernel joins those later.
  void set_growing_in_bulk(bool bulk) { growing_in_bulk_.store(bulk, std::memory_order_relaxed); }

  size_t full_page_bytes() const { return full_page_bytes_; }
  // What is charged to the budget. Takes no lock.
  uint64_t bytes() const { return charged_; }

 private:
  // Lies just before a page's first byte.
  struct Header {
    std::atomic<uint32_t> references;
    uint32_t bytes;
  };

  struct Slab {
    void* data;
    size_t size;
  };

  static Header& HeaderOf(std::byte* page) { return reinterpret_cast<Header*>(page)[-1]; }

  absl::StatusOr<std::byte*> TakeFullPage();
  absl::StatusOr<std::byte*> TakeSmallPage(size_t bytes);
  absl::Status AddSlab() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Raises the charge, if need be, to cover `bytes` more than is held now.
  absl::Status ChargeFor(size_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const size_t full_page_bytes_;
  const MemoryBudget budget_;

  std::atomic<bool> growing_in_bulk_ = false;
  std::atomic<uint64_t> charged_ = 0;

  Mutex mutex_;
  std::vector<Slab> slabs_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::byte*> free_pages_ ABSL_GUARDED_BY(mutex_);
  uint64_t slab_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t heap_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice::params
