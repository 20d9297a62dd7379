#pragma once

#include <map>
#include <memory>

#include "server/training/applier.h"
#include "sluice/server.h"

namespace sluice {

// Sets aside all that a push needs before the server takes it, so that applying it cannot fail,
// however much later that is. It also keeps the room that each trainer has been granted for its
// next pushes, within which no server can refuse one. Thread-safe.
class PushReserver {
 public:
  using Room = std::shared_ptr<MemoryBudget::Reservation>;

  // Up to `engines` share the budget.
  PushReserver(const ServerOptions& options, MemoryBudget budget, ThreadPool& pool, int engines)
      : options_(options), budget_(std::move(budget)), pool_(pool), engines_(engines) {}

  // Fills `share.promises` and `share.funds`, first from the caller's room.
  absl::Status Reserve(const Caller& caller, Share& share);

  // Raises the caller's room to `wanted` if the server has plenty, and returns what it then has.
  uint64_t Grant(const Caller& caller, uint64_t wanted);
  // Null if the caller has none. The payload of its push is allocated from it.
  Room RoomOf(const Caller& caller) const;
  // That client will not push again.
  void Release(uint64_t client);

 private:
  struct Granted {
    uint64_t client = 0;
    Room room;
  };

  const ServerOptions& options_;
  const MemoryBudget budget_;
  ThreadPool& pool_;
  const int engines_;

  mutable Mutex mutex_;
  std::map<int, Granted> by_rank_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
