#pragma once

#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "client/call/operation.h"
#include "core/gpu/gpu.h"

namespace sluice {

// Marks the work queued so far on a caller's CUDA stream, on each GPU that a call touches, so that
// the call can wait for it.
class Fence {
 public:
  explicit Fence(Stream stream) : stream_(stream) {}

  void Cover(Place place);
  void Cover(const std::vector<NamedVariable>& variables);

  bool empty() const { return devices_.empty(); }
  // Empties the fence if the stream was idle, which spares the call a change of thread.
  void DropIfPassed();
  // Returns early if `operation` ends.
  absl::Status Wait(const Operation& operation) const;

 private:
  Stream stream_;
  std::vector<int> devices_;
  std::vector<absl::StatusOr<gpu::Event>> events_;
};

// Starts operations in order, each once its fence has passed. The caller's own thread does that
// when nothing has to wait, so most clients never start this class's thread. Thread-safe.
class Sequencer {
 public:
  // An error ends the operation.
  using Task = std::function<absl::Status()>;

  ~Sequencer() { Stop(); }

  // `defer` keeps the task off the caller's thread, for one that may block.
  void Run(OperationPtr operation, Fence fence, bool defer, Task task);
  // Requires that every operation has ended.
  void Stop();

 private:
  struct Item {
    OperationPtr operation;
    Fence fence;
    Task task;
  };

  void Execute(const Item& item);
  void Work();

  Mutex mutex_;
  CondVar changed_;
  std::deque<Item> items_ ABSL_GUARDED_BY(mutex_);
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
