#pragma once

#include <atomic>
#include <string>

#include "core/path.h"
#include "server/commit_point.h"
#include "server/image.h"
#include "server/session/wait_queue.h"
#include "server/store/earlier_versions.h"

namespace sluice {

// The versions of each published scope whose home is this server, as the placements of their
// variables. Their values are in the servers' Uploads. Thread-safe.
//
// Call the Prepare methods and Clear through the commit point, with Extent::kNames or more.
class Publications {
 public:
  Publications(MemoryBudget budget, WaitQueue& waiting, EarlierVersions& earlier)
      : budget_(std::move(budget)), waiting_(waiting), earlier_(earlier) {}

  absl::StatusOr<Change> PreparePublish(PublishCommand& publish, v1::Response& response);
  // Changes only how many versions the scope keeps.
  absl::StatusOr<Change> PrepareKeep(const std::string& scope, uint32_t keep,
                                     v1::Response& response);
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
  // The uploads of the earlier versions that it keeps.
  std::vector<uint64_t> HistoryOf(const std::string& subject) const;
  StoredVersion Current(const std::string& scope) const;

  // The published variables of all scopes.
  size_t size() const { return size_; }

  void Export(ServerImage& image) const;
  absl::StatusOr<Change> PrepareImport(const ServerImage& image);
  void Clear();

 private:
  struct Version : StoredVersion {
    MemoryBudget::Lease descriptions;
  };
  // It outlasts DropScope, empty, so that a reader's version never comes to mean other values.
  struct Publication {
    Version current;
    // With the current one, the scope keeps this many versions.
    uint32_t keep = 1;
    // The newest first.
    std::vector<Version> history;
    MemoryBudget::Lease name;
  };

  absl::StatusOr<Version> NewVersion(StoredVersion version) const;
  static absl::StatusOr<const StoredVersion*> FindKept(const Publication& publication,
                                                       const FollowCommand& follow);
  // What the scope's uploads name as their subject. It is also its key and its followers' topic.
  static std::string SubjectOf(const std::string& scope) { return scope + '/'; }
  // Makes `next` the current version, and hands the one before to the EarlierVersions.
  void Replace(const std::string& subject, Publication& publication, Version next,
               const SaveReports& reports, v1::Response& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const MemoryBudget budget_;
  WaitQueue& waiting_;
  EarlierVersions& earlier_;
  std::atomic<size_t> size_ = 0;

  mutable Mutex mutex_;
  PathMap<Publication> publications_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
