#pragma once

#include <atomic>
#include <cstddef>
#include <memory_resource>

#include "core/memory/memory_budget.h"
#include "core/status.h"
#include "core/thread/mutex.h"

namespace sluice::params {

// Memory for the shard objects of one table and for their lists of pages. Thread-safe.
//
// A batch of ids reads these of nearly every shard. On the heap they would lie scattered among
// larger blocks, and each would take an entry of its own in the processor's cache of addresses.
class MetadataPool final : public std::pmr::memory_resource {
 public:
  explicit MetadataPool(MemoryBudget budget) : budget_(std::move(budget)) {}
  ~MetadataPool() override { budget_.RefundOverhead(charged_); }

  // Counts `bytes` as overhead for as long as the pool lives. An allocation cannot fail, so call
  // this beforehand for the small objects. Lists that grow larger count by themselves.
  absl::Status Charge(size_t bytes) {
    RETURN_IF_ERROR(budget_.ChargeOverhead(bytes));
    charged_ += bytes;
    return absl::OkStatus();
  }

 private:
  static constexpr size_t kSmallBytes = 512;

  void* do_allocate(size_t bytes, size_t alignment) override {
    if (bytes > kSmallBytes) budget_.AddOverhead(bytes);
    MutexLock lock(mutex_);
    return pool_.allocate(bytes, alignment);
  }
  void do_deallocate(void* block, size_t bytes, size_t alignment) override {
    if (bytes > kSmallBytes) budget_.RefundOverhead(bytes);
    MutexLock lock(mutex_);
    pool_.deallocate(block, bytes, alignment);
  }
  bool do_is_equal(const std::pmr::memory_resource& other) const noexcept override {
    return this == &other;
  }

  const MemoryBudget budget_;
  std::atomic<uint64_t> charged_ = 0;

  Mutex mutex_;
  std::pmr::unsynchronized_pool_resource pool_ ABSL_GUARDED_BY(mutex_){
      std::pmr::pool_options{.max_blocks_per_chunk = 64}};
};

}  // namespace sluice::params
