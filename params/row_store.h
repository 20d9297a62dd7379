#pragma once

#include <cstdint>
#include <vector>

#include "params/page_list.h"

namespace sluice::params {

// The rows of one shard, each in a numbered slot of `stride` floats. Not thread-safe. A copy
// shares the pages, as with PageList.
class RowStore {
 public:
  // A full page holds 2^PageShiftOf(stride) rows of `stride` floats, in this many bytes.
  static int PageShiftOf(int64_t stride);
  static size_t FullPageBytes(int64_t stride);

  RowStore(int64_t stride, PageAllocator& allocator, MetadataPool& metadata);
  RowStore(const RowStore& other);
  RowStore& operator=(const RowStore&) = delete;

  // Allocate and MakeWritable may move a row, but never change its slot.
  float* Row(uint32_t slot) const { return RowIn(pages(), page_shift_, stride_, slot); }

  // Row for callers that keep pages(), which lasts until the next Allocate.
  std::byte* const* pages() const { return pages_.data(); }
  static float* RowIn(std::byte* const* pages, uint32_t page_shift, size_t stride, uint32_t slot) {
    return reinterpret_cast<float*>(pages[slot >> page_shift]) +
           (slot & ((1u << page_shift) - 1)) * stride;
  }

  // Sets `slot` to an unused one, whose row is writable and uninitialised.
  absl::Status Allocate(uint32_t& slot);
  void Free(uint32_t slot) { free_slots_.push_back(slot); }

  // No slot from this one on has ever been handed out.
  uint32_t slots() const { return first_unused_; }

  absl::Status MakeWritable(uint32_t slot) { return pages_.MakeWritable(slot >> page_shift_); }

 private:
  absl::Status Grow();

  const uint32_t stride_;
  // A full page holds 2^page_shift_ rows. Only the last page may be smaller.
  const uint32_t page_shift_;
  PageList pages_;
  // Slots from `first_unused_` up to `capacity_` have never been handed out.
  uint32_t first_unused_ = 0;
  uint32_t capacity_ = 0;
  std::pmr::vector<uint32_t> free_slots_;
};

}  // namespace sluice::params
