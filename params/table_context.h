#pragma once

#include <atomic>
#include <cstdint>

#include "core/hash.h"
#include "params/id_index.h"
#include "params/optimizers.h"
#include "params/page_allocator.h"
#include "params/promised_rows.h"
#include "params/row_store.h"
#include "params/table_options.h"

namespace sluice::params {

// What all the shards of a table and its snapshots have in common: the settings, and the memory
// that pages come from. Thread-safe.
struct TableContext {
  TableContext(const TableOptions& first_options, const MemoryBudget& memory)
      : budget(memory),
        width(first_options.width),
        stride(StrideOf(first_options)),
        state_width(LayoutFor(first_options.optimizer, width).width),
        metadata(budget),
        index_pages(IdIndex::kSegmentEntries * sizeof(IndexEntry), budget),
        row_pages(RowStore::FullPageBytes(stride), budget) {
    Configure(first_options);
  }

  // Requires the same width and stride, and the exclusive locks of all shards.
  void Configure(const TableOptions& chosen) {
    options = chosen;
    initial_state = LayoutFor(options.optimizer, width).initial;
    candidate_limit = CandidatesPerShard(options);
    evicts_when_full = options.when_full == TableOptions::WhenFull::kEvict;
    height = options.height;
    admit_after = options.admit_after;
    row_limit = RowsPerShard(options);
    refuses_when_full = options.max_bytes != 0 && !evicts_when_full;
    tracks_use = TracksUse(options);
  }

  // Where an array lies in a row. Array 0 is the values, and those of the optimizer's state follow.
  int64_t OffsetOf(uint32_t array) const {
    return array == 0 ? 0 : width + (array - 1) * state_width;
  }
  int64_t WidthOf(uint32_t array) const { return array == 0 ? width : state_width; }
  absl::Status CheckArray(uint32_t array) const {
    StateLayout layout;
    layout.arrays = stride == width ? 0 : static_cast<int>((stride - width) / state_width);
    return params::CheckArray(layout, array);
  }

  void SetGrowingInBulk(bool bulk) {
    index_pages.set_growing_in_bulk(bulk);
    row_pages.set_growing_in_bulk(bulk);
  }

  const MemoryBudget budget;
  const int64_t width;
  // Floats in a row with its optimizer state, and in each array of that state.
  const int64_t stride;
  const int64_t state_width;
  const uint64_t hash_multiplier = RandomId() | 1;

  // Reading these takes the lock of any shard. The table has the current learning rate.
  TableOptions options;
  float initial_state = 0;
  int64_t candidate_limit = 0;
  bool evicts_when_full = false;

  // These need no lock. Both limits are those of each shard.
  std::atomic<int64_t> height;
  std::atomic<int> admit_after;
  std::atomic<int64_t> row_limit;
  std::atomic<bool> refuses_when_full;
  // Whether IndexEntry::last_used is kept up to date.
  std::atomic<bool> tracks_use;

  // How many snapshots exist. With none, every shard and page is writable.
  std::atomic<int> snapshots = 0;

  PromisedRows promised;

  MetadataPool metadata;
  PageAllocator index_pages;
  PageAllocator row_pages;
};

}  // namespace sluice::params
