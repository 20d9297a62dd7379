#pragma once

#include <memory>

#include "server/session/wait_queue.h"

namespace sluice {

// Keeps an edit and a requested checkpoint from being agreed among the servers of a synchronous job
// at the same time. One server could otherwise save before the edit, and another after it. The edit
// is the one that gives way, so the two cannot deadlock. Thread-safe.
class EditGate {
 public:
  // Lasts until it is dropped, which is safe under any lock but the gate's.
  using Pass = std::shared_ptr<void>;

  EditGate(WaitQueue& waiting, Workers& workers) : waiting_(waiting), workers_(workers) {}

  // Null while a checkpoint has a pass.
  Pass AdmitEdit();

  Pass AdmitCheckpoint();
  // For a call of a checkpoint that has a pass. Returns false if edits still have theirs, and the
  // call has failed or is parked until `again`.
  bool AwaitEdits(const CallPtr& call, const WaitQueue::Resume& again);

 private:
  WaitQueue& waiting_;
  Workers& workers_;

  Mutex mutex_;
  int edits_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<int> checkpoints_ = 0;
};

}  // namespace sluice
