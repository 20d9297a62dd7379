#pragma once

#include <atomic>
#include <cstdint>

#include "server/commit_point.h"
#include "server/store/publications.h"
#include "server/store/upload_review.h"
#include "server/store/uploads.h"
#include "server/store/variables.h"
#include "server/store/writer_teams.h"

namespace sluice {

// Serves the commands that store, publish and read by name. Each Serve finishes or parks the call,
// which owns the command. Thread-safe.
class Store {
 public:
  struct Dependencies {
    PartResources resources;
    CommitPoint& commit_point;
    WaitQueue& waiting;
    Workers& workers;
    const SettledIndex& index;
    // Welcome.instance.
    uint64_t instance;
    bool takes_checkpoints;
    // Gives the number of synchronous steps applied.
    std::function<uint64_t()> step;
  };

  explicit Store(const Dependencies& with);

  void Serve(const CallPtr& call, PutCommand& put);
  void Serve(const CallPtr& call, GetCommand& get);
  void Serve(const CallPtr& call, ListCommand& list);
  void Serve(const CallPtr& call, DeleteCommand& command);
  void Serve(const CallPtr& call, StageCommand& stage);
  void Serve(const CallPtr& call, JoinCommand& join);
  void Serve(const CallPtr& call, FetchCommand& fetch);
  void Serve(const CallPtr& call, SettleCommand& settle);
  void Serve(const CallPtr& call, PublishCommand& publish);
  void Serve(const CallPtr& call, FollowCommand& follow);
  void Serve(const CallPtr& call, ReviewCommand& review);

  Variables& variables() { return variables_; }
  const Variables& variables() const { return variables_; }
  Uploads& uploads() { return uploads_; }
  UploadReview& review() { return review_; }

  // The variables, parameters and published variables that have a name here.
  size_t size() const { return variables_.size() + publications_.size(); }
  // The puts, deletions and publishes so far that changed a name or a part on this server.
  uint64_t changes() const { return writes_ + changed_parts_; }

  // The client has closed or is out of touch, so the writers that wait for it should not.
  void ClientLost(uint64_t client);
  // For a restore, which may have brought what any call waits for.
  void WakeAllWaiters();

  // These require the commit point's Extent::kEverything. An import replaces what has the same
  // names.
  void Export(ServerImage& image) const;
  absl::StatusOr<Change> PrepareImport(const ServerImage& image);
  void Clear();
  // For a backup: what Export leaves out, to add after the import.
  void ExportLive(ServerImage& image, v1::CopyState& state) const;
  void ImportLive(const ServerImage& image, const v1::CopyState& state);

 private:
  // Commits a put, deletion or publish, with the uploads that it makes visible, and puts its number
  // in the reply.
  absl::Status CommitWrite(Call& call, const Placements& staged, CommitPoint::Prepare prepare);
  // Serves a parked call again. The thread that wakes it may not be fit for that.
  template <typename Parked>
  WaitQueue::Resume Again();
  absl::Status ReadParameters(const Variables::FoundParameters& parameters, Reply& reply);
  // The upload is the first call's, whose command has the pieces of all.
  absl::Status Stage(Journal::Calls calls);
  absl::Status Fetch(const FetchCommand& fetch, ThreadPool* pool, Reply& reply);

  const PartResources resources_;
  CommitPoint& commit_point_;
  WaitQueue& waiting_;
  Workers& workers_;
  const std::function<uint64_t()> step_;
  const bool takes_checkpoints_;
  Uploads uploads_;
  EarlierVersions earlier_;
  Variables variables_;
  Publications publications_;
  UploadReview review_;
  WriterBarriers barriers_;
  WriterTeams teams_;
  // Those whose home is this server, and the others.
  std::atomic<uint64_t> writes_ = 0;
  std::atomic<uint64_t> changed_parts_ = 0;
  // It starts from the time, so that a late Settle of a change that a restart has undone cannot
  // pass for newer than what was committed since.
  std::atomic<uint64_t> last_commit_ = absl::ToUnixMicros(absl::Now());
};

}  // namespace sluice
