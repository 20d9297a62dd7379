#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "core/thread/mutex.h"
#include "sluice/pending.h"

namespace sluice::internal {

// What a Pending refers to. Thread-safe.
class Completion {
 public:
  using Versions = std::vector<std::pair<std::string, uint64_t>>;

  virtual ~Completion() = default;

  // Wakes the waiters and runs the callbacks. Call it once.
  void Publish(const absl::Status& status, Versions versions = {});

  // Asks for the work to end soon.
  virtual void Cancel() {}

 protected:
  // Called on a thread that is about to block, for at most that long. It may do the work meanwhile.
  virtual void BeforeWait(absl::Duration) {}
  // Called on a thread that will not block, so that other threads must bring the work to its end.
  virtual void ContinueInBackground() {}

  bool published() const { return done_; }

 private:
  friend class sluice::Pending;

  Mutex mutex_;
  CondVar published_;
  std::atomic<bool> done_ = false;  // Set under the mutex.
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  Versions versions_ ABSL_GUARDED_BY(mutex_);
  bool versions_sorted_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::function<void(const absl::Status&)>> callbacks_ ABSL_GUARDED_BY(mutex_);
};

// A call that has already finished.
Pending Finished(const absl::Status& status);

}  // namespace sluice::internal
