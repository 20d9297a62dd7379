#pragma once

#include <cstdint>
#include <vector>

#include "params/page_list.h"

namespace sluice::params {

// The rows of one shard, each in a numbered slot of `stride` floats. Not thread-safe. A copy
// shares the pages, as with PageList.
class RowStore {
 public:
  // The size of a full page for rows of `stride` floats.
  static size_t FullPageBytes(int64_t stride);

  RowStore(int64_t stride, PageAllocator& allocator, MetadataPool& metadata);

  // Allocate and MakeWritable may move a row, but never change its slot.
  float* Row(uint32_t slot) const {
    return reinterpret_cast<float*>(pages_[slot >> page_shift_]) +
           (slot & ((1u << page_shift_) - 1)) * size_t{stride_};
  }

  // Sets `slot` to an unused one, whose row is writable and uninitialised.
  absl::Status Allocate(uint32_t& slot);
  void Free(uint32_t slot) { free_slots_.push_back(slot); }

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
  std::vector<uint32_t> free_slots_;
};

}  // namespace sluice::params
