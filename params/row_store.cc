#include "params/row_store.h"

#include <algorithm>
#include <bit>

#include "core/status.h"
#include "params/id_index.h"

namespace sluice::params {
namespace {

// Every shard has a last page that is partly unused, so larger pages would waste more.
constexpr size_t kRowPageBytes = 16 * kKiB;
// Until a shard has this many pages, a new page starts at a quarter of its full size.
constexpr size_t kFewPages = 4;

}  // namespace

int RowStore::PageShiftOf(int64_t stride) {
  return std::bit_width((kRowPageBytes / sizeof(float) / stride) | 1) - 1;
}

size_t RowStore::FullPageBytes(int64_t stride) {
  return stride * sizeof(float) << PageShiftOf(stride);
}

RowStore::RowStore(int64_t stride, PageAllocator& allocator, MetadataPool& metadata)
    : stride_(stride),
      page_shift_(PageShiftOf(stride)),
      pages_(allocator, metadata),
      free_slots_(&metadata) {}

RowStore::RowStore(const RowStore& other)
    : stride_(other.stride_),
      page_shift_(other.page_shift_),
      pages_(other.pages_),
      first_unused_(other.first_unused_),
      capacity_(other.capacity_),
      free_slots_(other.free_slots_, other.free_slots_.get_allocator()) {}

absl::Status RowStore::Allocate(uint32_t& slot) {
  if (!free_slots_.empty()) {
    RETURN_IF_ERROR(MakeWritable(free_slots_.back()));
    slot = free_slots_.back();
    free_slots_.pop_back();
    return absl::OkStatus();
  }
  if (first_unused_ == capacity_) RETURN_IF_ERROR(Grow());
  RETURN_IF_ERROR(MakeWritable(first_unused_));
  slot = first_unused_++;
  return absl::OkStatus();
}

// Doubles the last page if it is not of full size yet, and otherwise adds a page.
absl::Status RowStore::Grow() {
  if (capacity_ >= IdState::kMaxSlots) {
    return ResourceExhausted("one shard holds at most ", capacity_, " rows of a table");
  }
  const size_t row_bytes = stride_ * sizeof(float);
  const uint32_t page_rows = 1u << page_shift_;
  if (const uint32_t last_rows = capacity_ % page_rows; last_rows > 0) {
    RETURN_IF_ERROR(pages_.Reallocate(pages_.size() - 1, 2 * row_bytes * last_rows));
    capacity_ += last_rows;
    return absl::OkStatus();
  }
  uint32_t rows = page_rows;
  if (pages_.size() < kFewPages) rows = pages_.size() == 0 ? 1 : std::max(1u, page_rows / 4);
  RETURN_IF_ERROR(pages_.Append(rows * row_bytes));
  capacity_ += rows;
  return absl::OkStatus();
}

}  // namespace sluice::params
