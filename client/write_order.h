#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "client/sequencer.h"

namespace sluice {

// Holds a call back until this client's earlier writes to the same names have ended. Calls on other
// names go ahead. Thread-safe.
class WriteOrder {
 public:
  // A lookup can fall back to another scope, so names with one leaf share a key.
  static uint64_t KeyOf(std::string_view path);

  void Run(const OperationPtr& operation, std::vector<uint64_t> keys, bool writes, Fence fence,
           Sequencer::Task task);
  // Waits for every write started so far.
  void AwaitWrites();

  void Stop() { sequencer_.Stop(); }

 private:
  Sequencer sequencer_;

  Mutex mutex_;
  absl::flat_hash_map<uint64_t, OperationPtr> last_write_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
