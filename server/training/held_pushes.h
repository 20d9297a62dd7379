#pragma once

#include <map>
#include <memory>

#include "server/replication/journal.h"
#include "server/session/wait_queue.h"

namespace sluice {

// The pushes that have reserved all that they need here, and wait for their client to learn that
// they have on every server. Thread-safe.
class HeldPushes {
 public:
  HeldPushes(WaitQueue& waiting, const Journal& journal) : waiting_(waiting), journal_(journal) {}

  // Parks the push until its ticket is committed, and then calls `next`. If the client gives up or
  // the deadline passes first, the call fails and `next` is dropped.
  void Hold(const CallPtr& push, uint64_t ticket, WaitQueue::Resume next);
  // Finishes or parks the call.
  void Serve(const CallPtr& call, const ConfirmCommand& confirm);

 private:
  void Commit(const CallPtr& call, const std::string& topic);

  WaitQueue& waiting_;
  const Journal& journal_;

  Mutex mutex_;
  // The topics of the parked pushes. An entry goes stale when its push leaves the queue.
  std::map<std::string, std::weak_ptr<void>> held_ ABSL_GUARDED_BY(mutex_);
  // The same for the commits that a primary leaves unanswered.
  std::map<std::string, std::weak_ptr<void>> committed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
