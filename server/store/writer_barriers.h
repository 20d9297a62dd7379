#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/session/wait_queue.h"

namespace sluice {

// Where the calls of the writers that publish together wait for each other. Thread-safe.
class WriterBarriers {
 public:
  explicit WriterBarriers(WaitQueue& waiting) : waiting_(waiting) {}

  // Calls meet by `key`. The last to arrive gets them all, in the writers' order, and must finish
  // them. Any other gets none, and is parked or has failed. `deed` is what an error says that a
  // writer has not done.
  std::vector<CallPtr> Arrive(const std::string& key, const v1::Writer& writer, const CallPtr& call,
                              const std::string& deed);
  // Fails that client's calls, so that no barrier counts on a writer that may be dead.
  void ClientLost(uint64_t client);
  bool empty() const;

 private:
  struct Parked {
    v1::Writer writer;
    // It expires when the call times out or is cancelled.
    std::weak_ptr<Call> call;
  };
  struct Barrier {
    std::string topic;
    uint32_t writers = 0;
    // By writer.
    std::map<uint32_t, Parked> parked;
    // Only the last to arrive touches this, while it wakes the others.
    std::map<uint32_t, CallPtr> woken;
  };

  // Forgets the calls that have ended, and returns the barrier for `key`.
  std::shared_ptr<Barrier> Open(const std::string& key, uint32_t writers)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Park(const std::shared_ptr<Barrier>& barrier, const v1::Writer& writer,
                    const CallPtr& call, const std::string& deed)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailParked(const std::vector<CallPtr>& calls, const absl::Status& why);
  std::vector<CallPtr> Release(Barrier& barrier, uint32_t index, const CallPtr& call);

  WaitQueue& waiting_;

  mutable Mutex mutex_;
  std::map<std::string, std::shared_ptr<Barrier>> barriers_ ABSL_GUARDED_BY(mutex_);
  uint64_t opened_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace sluice
