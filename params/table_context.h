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

// What all the shards of a table and its snapshots have in common: the settings that never change,
// and the memory that pages come from. Thread-safe.
struct TableContext {
  TableContext(const TableOptions& table_options, const MemoryBudget& budget)
      : options(table_options),
        state(LayoutFor(options.optimizer, options.width)),
        stride(StrideOf(options)),
        row_limit(RowsPerShard(options)),
        candidate_limit(CandidatesPerShard(options)),
        evicts_when_full(options.when_full == TableOptions::WhenFull::kEvict),
        refuses_when_full(options.max_bytes != 0 && !evicts_when_full),
        tracks_use(options.evict_after_idle_steps > 0 || options.admit_after > 1 ||
                   evicts_when_full),
        metadata(budget),
        index_pages(IdIndex::kSegmentEntries * sizeof(IndexEntry), budget),
        row_pages(RowStore::FullPageBytes(stride), budget) {}

  void SetGrowingInBulk(bool bulk) {
    index_pages.set_growing_in_bulk(bulk);
    row_pages.set_growing_in_bulk(bulk);
  }

  // As declared. The Table has the current learning rate.
  const TableOptions options;
  const StateLayout state;
  // Floats in a row with its optimizer state.
  const int64_t stride;
  // The limits of each shard.
  const int64_t row_limit;
  const int64_t candidate_limit;
  const bool evicts_when_full;
  const bool refuses_when_full;
  // Whether IndexEntry::last_used is kept up to date.
  const bool tracks_use;
  const uint64_t hash_multiplier = RandomId() | 1;

  // How many snapshots exist. With none, every shard and page is writable.
  std::atomic<int> snapshots = 0;

  PromisedRows promised;

  MetadataPool metadata;
  PageAllocator index_pages;
  PageAllocator row_pages;
};

}  // namespace sluice::params
