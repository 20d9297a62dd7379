#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/call/sequencer.h"

namespace sluice {

// Holds a call back until this client's earlier writes to the same names have ended. Calls on other
// names go ahead. Thread-safe.
class WriteOrder {
 public:
  // Returns the key under which calls on `path` are ordered. A read can fall back to a parent
  // scope, so names with the same leaf share a key.
  static uint64_t KeyOf(std::string_view path);

  void Run(const OperationPtr& operation, std::vector<uint64_t> keys, bool writes, Fence fence,
           Sequencer::Task task);
  // Waits for every write started so far.
  void AwaitWrites();

  void Stop() { sequencer_.Stop(); }

 private:
  // A call's place in the queue. A write that ends before its turn, for example by Cancel, keeps
  // its place, since the calls behind it still have to wait for those in front.
  struct Ticket {
    OperationPtr operation;
    std::vector<uint64_t> keys;
    Fence fence;
    Sequencer::Task task;
    int ahead = 0;
    bool ended = false;
    std::vector<std::shared_ptr<Ticket>> behind;
  };
  using TicketPtr = std::shared_ptr<Ticket>;

  void End(const TicketPtr& write);
  void Start(Ticket& ticket, bool defer);

  Sequencer sequencer_;

  Mutex mutex_;
  absl::flat_hash_map<uint64_t, TicketPtr> last_write_ ABSL_GUARDED_BY(mutex_);
  std::set<OperationPtr> writes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
