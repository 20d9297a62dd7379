#pragma once

#include <cstddef>
#include <vector>

#include "params/metadata_pool.h"
#include "params/page_allocator.h"

namespace sluice::params {

// A growing list of copy-on-write pages. Not thread-safe.
//
// A copy of the list shares its pages, and calls MakeWritable before it writes to one. The list
// that it was copied from is only read from then on, and may be read and dropped on any thread.
class PageList {
 public:
  // The allocator and the pool must outlive the list and its copies.
  PageList(PageAllocator& allocator, MetadataPool& metadata)
      : pages_(&metadata), allocator_(allocator) {}
  PageList(const PageList& other);
  PageList& operator=(const PageList&) = delete;
  ~PageList();

  size_t size() const { return pages_.size(); }
  // Lasts until the next Append.
  std::byte* const* data() const { return pages_.data(); }
  std::byte* operator[](size_t page) const { return pages_[page]; }

  // Adds an uninitialised page.
  absl::Status Append(size_t bytes);
  // Moves `page` to new memory of `bytes`, at least its present size, and keeps its contents.
  absl::Status Reallocate(size_t page, size_t bytes);

  // Moves `page` to memory of its own if another list holds it.
  absl::Status MakeWritable(size_t page) {
    if (!may_share_ || PageAllocator::HasOneReference(pages_[page])) {
      return absl::OkStatus();
    }
    return Reallocate(page, PageAllocator::SizeOf(pages_[page]));
  }
  absl::Status MakeAllWritable();

 private:
  std::pmr::vector<std::byte*> pages_;
  PageAllocator& allocator_;
  // False if every page is known to be writable.
  bool may_share_ = false;
};

}  // namespace sluice::params
