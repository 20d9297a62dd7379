#pragma once

#include <atomic>
#include <memory>

#include "core/thread/fair_shared_mutex.h"
#include "params/shard_array.h"
#include "params/shard_locks.h"

namespace sluice::params {

// All that a Table holds, with its locks. The changes of table_changes.h and the reads of
// table_reads.h work on it.
struct TableState {
  TableState(const TableOptions& options, uint64_t steps_taken, uint64_t start,
             const MemoryBudget& budget)
      : optimizer(options.optimizer),
        optimizer_start(start),
        steps(steps_taken),
        shards(std::make_shared<TableContext>(options, budget)) {}

  TableContext& context() const { return shards.context(); }

  // Puts updates, changes of settings and snapshots in one order, and guards the members up to
  // `steps`. It is taken before any shard's lock. Lookups never take it.
  mutable FairSharedMutex update_mutex;
  // With the current learning rate.
  Optimizer optimizer;
  // The steps that had been taken when the optimizer's state was fresh, and when the shards' logs
  // of changes began.
  const uint64_t optimizer_start;
  uint64_t logs_start = 0;
  // May be read without the lock.
  std::atomic<uint64_t> steps;

  mutable ShardLocks locks;
  ShardArray shards;
};

}  // namespace sluice::params
