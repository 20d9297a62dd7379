#pragma once

#include <cstddef>
#include <memory_resource>

#include "core/thread/mutex.h"

namespace sluice::params {

// Memory for the shard objects of one table and for their lists of pages. Thread-safe.
//
// A batch of ids reads these of nearly every shard. On the heap they would lie scattered among
// larger blocks, and each would take an entry of its own in the processor's cache of addresses.
class MetadataPool final : public std::pmr::memory_resource {
 private:
  void* do_allocate(size_t bytes, size_t alignment) override {
    MutexLock lock(mutex_);
    return pool_.allocate(bytes, alignment);
  }
  void do_deallocate(void* block, size_t bytes, size_t alignment) override {
    MutexLock lock(mutex_);
    pool_.deallocate(block, bytes, alignment);
  }
  bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override {
    return this == &other;
  }

  Mutex mutex_;
  std::pmr::unsynchronized_pool_resource pool_ ABSL_GUARDED_BY(mutex_){
      std::pmr::pool_options{.max_blocks_per_chunk = 64}};
};

}  // namespace sluice::params
