#include "client/write_order.h"

#include <atomic>
#include <set>
#include <utility>

#include "core/hash.h"
#include "core/path.h"

namespace sluice {

uint64_t WriteOrder::KeyOf(std::string_view path) { return HashBytes(LeafOf(path)); }

void WriteOrder::Run(const OperationPtr& operation, std::vector<uint64_t> keys, bool writes,
                     Fence fence, Sequencer::Task task) {
  std::set<OperationPtr> earlier;
  {
    MutexLock lock(mutex_);
    for (const uint64_t key : keys) {
      const auto found = last_write_.find(key);
      if (found != last_write_.end() && found->second != operation) earlier.insert(found->second);
      if (writes) last_write_[key] = operation;
    }
  }
  if (writes) {
    operation->AtEnd([this, keys = std::move(keys), raw = operation.get()](const absl::Status&) {
      MutexLock lock(mutex_);
      for (const uint64_t key : keys) {
        const auto found = last_write_.find(key);
        if (found != last_write_.end() && found->second.get() == raw) last_write_.erase(found);
      }
    });
  }
  if (earlier.empty()) return sequencer_.Run(operation, std::move(fence), false, std::move(task));
  auto left = std::make_shared<std::atomic<size_t>>(earlier.size());
  for (const OperationPtr& write : earlier) {
    write->AtEnd([this, left, operation, fence, task](const absl::Status&) {
      if (--*left == 0) sequencer_.Run(operation, fence, true, task);
    });
  }
}

void WriteOrder::AwaitWrites() {
  std::set<OperationPtr> writes;
  {
    MutexLock lock(mutex_);
    for (const auto& [key, write] : last_write_) writes.insert(write);
  }
  for (const OperationPtr& write : writes) Pending(write).Wait().IgnoreError();
}

}  // namespace sluice
