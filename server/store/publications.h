#pragma once

#include <atomic>
#include <string>

#include "core/path.h"
#include "server/commit_point.h"
#include "server/image.h"
#include "server/session/wait_queue.h"
#include "server/store/earlier_versions.h"

namespace sluice {

// The current version of each published scope whose home is this server, as the placements of its
// variables. Their values are in the servers' Uploads. Thread-safe.
//
// Call the Prepare methods and Clear through the commit point, with Extent::kNames or more.
class Publications {
 public:
  Publications(MemoryBudget budget, WaitQueue& waiting, EarlierVersions& earlier)
      : budget_(std::move(budget)), waiting_(waiting), earlier_(earlier) {}

  absl::StatusOr<Change> PreparePublish(PublishCommand& publish, v1::Response& response);
  // Empties those in `scope` and below it, and lists them in `response` as superseded.
  Change PrepareDrop(const std::string& scope, v1::Response& response);
  // Call it after a publish has been committed.
  void WakeFollowers(const std::string& scope) { waiting_.Wake(SubjectOf(scope)); }

  // Fills the call's reply. If the version is not there yet, parks the call and returns false.
  absl::StatusOr<bool> Follow(const CallPtr& call, const FollowCommand& follow,
                              const WaitQueue::Resume& again);
  void List(const std::string& scope, Placements& placements) const;
  // For the scope's path and a slash. 0 if nothing is published there.
  uint64_t UploadOf(const std::string& subject) const;

  // The published variables of all scopes.
  size_t size() const { return size_; }

  void Export(ServerImage& image) const;
  absl::StatusOr<Change> PrepareImport(const ServerImage& image);
  void Clear();

 private:
  // It outlasts DropScope, empty, so that a reader's version never comes to mean other values.
  struct Publication {
    StoredVersion current;
    // For the scope's name, and for the descriptions of its variables.
    MemoryBudget::Lease name;
    MemoryBudget::Lease descriptions;
  };

  absl::StatusOr<Publication> NewPublication(const std::string& scope, StoredVersion current) const;
  // What the scope's uploads name as their subject. It is also its key and its followers' topic.
  static std::string SubjectOf(const std::string& scope) { return scope + '/'; }
  // Leaves the earlier one in `next`.
  void Swap(const std::string& subject, Publication& next) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const MemoryBudget budget_;
  WaitQueue& waiting_;
  EarlierVersions& earlier_;
  std::atomic<size_t> size_ = 0;

  mutable Mutex mutex_;
  PathMap<Publication> publications_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
