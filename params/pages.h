#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/memory/memory_budget.h"

namespace sluice::params {

// A growing list of equal pages, aligned to cache lines. Copies share the pages, and are for
// reading; the original calls Own before it writes. Copies may be dropped on any thread.
//
// Pages are cut from slabs that grow to the size of a huge page. A page that nobody holds is used
// again, and the slabs are freed with the last copy.
class Pages {
 public:
  Pages(size_t page_bytes, MemoryBudget budget);

  size_t size() const { return data_.size(); }
  std::byte* operator[](size_t page) const { return data_[page]; }
  // All slabs.
  uint64_t bytes() const;

  // The first touch of a huge page takes up to milliseconds, which only a call that adds many rows
  // can afford. Otherwise slabs start on small pages, and the kernel joins those later.
  void set_growing_in_bulk(bool bulk) { bulk_ = bulk; }

  // Adds an uninitialised page.
  absl::Status Append();

  // Whether a copy exists. If not, Own has nothing to do.
  bool shared() const { return !copies_.unique(); }
  // Moves `page` to memory of its own if a copy holds it.
  absl::Status Own(size_t page);

 private:
  class Arena;

  std::shared_ptr<Arena> arena_;
  // Only its count of references matters. It comes before the pages so that it drops after them.
  Buffer copies_;
  std::vector<Buffer> pages_;
  // The same addresses, packed for the cache.
  std::vector<std::byte*> data_;
  bool bulk_ = false;
};

}  // namespace sluice::params
