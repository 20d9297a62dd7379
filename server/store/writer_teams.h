#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "server/store/publications.h"
#include "server/store/writer_barriers.h"

namespace sluice {

// The writers that are publishing a version together, for the scopes whose home is this server.
// Thread-safe.
//
// A team forms when every writer has made its offer, and ends when writer 0 commits. If a writer
// fails or is lost before that, the upload is given up here, so that no version appears, and the
// others hear why at once.
class WriterTeams {
 public:
  struct Dependencies {
    const MemoryBudget& budget;
    CommitPoint& commit_point;
    WaitQueue& waiting;
    WriterBarriers& barriers;
    Uploads& uploads;
    const Publications& publications;
    // Welcome.instance.
    uint64_t instance;
  };

  explicit WriterTeams(const Dependencies& with) : with_(with) {}

  void Serve(const CallPtr& call, const v1::Join& join);
  // Call it after a publish has been committed.
  void Committed(const std::string& scope, uint64_t upload);
  void ClientLost(uint64_t client);
  bool empty() const;

 private:
  struct Team {
    uint64_t upload = 0;
    // By writer.
    std::vector<uint64_t> clients;
    MemoryBudget::Lease description;
  };

  // Fills the replies to the offers.
  absl::Status Form(const std::string& scope, const std::vector<CallPtr>& offers);
  // Returns nothing if it has parked the call.
  std::optional<absl::Status> Watch(const CallPtr& call, const v1::Join& join);
  // A new primary learns the team from the writers that watch.
  void Rejoin(const v1::Join& join, uint64_t client) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Does nothing unless the scope's team has that upload.
  void Dissolve(const std::string& scope, uint64_t upload, const absl::Status& why);
  uint64_t UploadOfTeam(const std::string& scope) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Dependencies with_;

  mutable Mutex mutex_;
  std::map<std::string, Team> teams_ ABSL_GUARDED_BY(mutex_);
  // Why the last few uploads were given up, for the writers that ask late.
  std::deque<std::pair<uint64_t, absl::Status>> dissolved_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
