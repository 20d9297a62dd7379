#pragma once

#include <atomic>
#include <cstdint>

#include "server/commit_point.h"
#include "server/store/publications.h"
#include "server/store/uploads.h"
#include "server/store/variables.h"

namespace sluice {

// Serves the commands that store, publish and read by name. Each Serve finishes or parks the call,
// which owns the command. Thread-safe.
class Store {
 public:
  // `step` gives the number of synchronous steps applied.
  Store(CommitPoint& commit_point, WaitQueue& waiting, Workers& workers,
        std::function<uint64_t()> step);

  void Serve(const CallPtr& call, PutCommand& put);
  void Serve(const CallPtr& call, GetCommand& get);
  void Serve(const CallPtr& call, ListCommand& list);
  void Serve(const CallPtr& call, DeleteCommand& command);
  void Serve(const CallPtr& call, StageCommand& stage);
  void Serve(const CallPtr& call, FetchCommand& fetch);
  void Serve(const CallPtr& call, SettleCommand& settle);
  void Serve(const CallPtr& call, PublishCommand& publish);
  void Serve(const CallPtr& call, FollowCommand& follow);

  Variables& variables() { return variables_; }
  const Variables& variables() const { return variables_; }
  Uploads& uploads() { return uploads_; }

  // The variables, parameters and published variables that have a name here.
  size_t size() const { return variables_.size() + publications_.size(); }
  // The puts, deletions and publishes so far. Each tells its client its own number in this count.
  uint64_t writes() const { return writes_; }

  // These require the commit point's Extent::kEverything. Import replaces what has the same names.
  void Export(ServerImage& image) const;
  void Import(const ServerImage& image);
  void Clear();

 private:
  // Commits a change that counts among writes(), and puts its number in `response`.
  absl::Status CommitWrite(v1::Response& response,
                           absl::FunctionRef<absl::StatusOr<Change>()> prepare);
  // Serves a parked call again. The thread that wakes it may not be fit for that.
  template <typename Parked>
  WaitQueue::Resume Again();
  absl::Status ReadParameters(const Variables::FoundParameters& parameters, Reply& reply);
  absl::Status Fetch(const FetchCommand& fetch, Reply& reply);

  CommitPoint& commit_point_;
  WaitQueue& waiting_;
  Workers& workers_;
  const std::function<uint64_t()> step_;
  Variables variables_;
  Publications publications_;
  Uploads uploads_;
  std::atomic<uint64_t> writes_ = 0;
};

}  // namespace sluice
