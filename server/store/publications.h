#pragma once

#include <atomic>
#include <string>

#include "core/path.h"
#include "server/commit_point.h"
#include "server/image.h"
#include "server/session/wait_queue.h"

namespace sluice {

// The current version of each published scope whose home is this server, as the placements of its
// variables. Their values are in the servers' Uploads. Thread-safe.
//
// Call the Prepare methods, Import and Clear through the commit point, with Extent::kNames or more.
class Publications {
 public:
  explicit Publications(WaitQueue& waiting) : waiting_(waiting) {}

  absl::StatusOr<Change> PreparePublish(PublishCommand& publish);
  // Empties those in `scope` and below it, and lists them in `response` as superseded.
  Change PrepareDrop(const std::string& scope, v1::Response& response);
  // Call it after a publish has been committed.
  void WakeFollowers(const std::string& scope) { waiting_.Wake(SubjectOf(scope)); }

  // Fills the call's reply. If the version is not there yet, parks the call and returns false.
  absl::StatusOr<bool> Follow(const CallPtr& call, const FollowCommand& follow,
                              const WaitQueue::Resume& again);
  void List(const std::string& scope, Placements& placements) const;

  // The published variables of all scopes.
  size_t size() const { return size_; }

  void Export(ServerImage& image) const;
  void Import(const ServerImage& image);
  void Clear();

 private:
  // It outlasts DropScope, empty, so that a reader's version never comes to mean other values.
  struct Publication {
    uint64_t version = 0;
    bool dropped = false;
    Placements variables;
  };

  // What the scope's uploads name as their subject. It is also its key and its followers' topic.
  static std::string SubjectOf(const std::string& scope) { return scope + '/'; }
  void Replace(Publication& slot, Publication next) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  WaitQueue& waiting_;
  std::atomic<size_t> size_ = 0;

  mutable Mutex mutex_;
  PathMap<Publication> publications_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
