#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "server/rpc/memory_account.h"

namespace sluice {

// Takes memory back from readers when a writer needs it, by breaking their connections. A reader
// then connects again and repeats its calls. Thread-safe.
//
// Those that hold the most, and have held it for longest, go first. Evicting takes none of the
// engine's locks: the network threads find the connections broken, and free what they held.
class Evictor {
 public:
  // Gets the number of threads that wait for evicted memory. It must see to it that some other
  // thread serves the network.
  using OnWait = std::function<void(int waiting)>;

  // Creates the evictor that reclaims for `budget` for as long as it lives.
  static std::shared_ptr<Evictor> For(const MemoryBudget& budget);
  explicit Evictor(MemoryBudget budget) : budget_(std::move(budget)) {}

  // Waits for a call of the earlier function to return.
  void set_on_wait(OnWait on_wait);

  std::shared_ptr<MemoryAccount> NewAccount();

  // Evicts for a shortfall, without waiting. Returns whether enough memory may be on its way. If
  // not, it evicts nobody, unless told to free `what_it_can`.
  bool Evict(const MemoryBudget::Shortfall& shortfall, bool what_it_can);

  // Whether some charge is waiting for evicted memory.
  bool reclaiming() const { return waiting_ > 0; }

 private:
  // Evicts, and waits for the memory, which usually takes milliseconds.
  void Reclaim(const MemoryBudget::Shortfall& shortfall);
  std::vector<std::shared_ptr<MemoryAccount>> Accounts();

  const MemoryBudget budget_;
  std::atomic<int> waiting_ = 0;

  Mutex mutex_;
  OnWait on_wait_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<MemoryAccount>> accounts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
