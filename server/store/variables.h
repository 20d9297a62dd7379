#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/path.h"
#include "server/commit_point.h"
#include "server/image.h"
#include "server/session/wait_queue.h"

namespace sluice {

// The server's tree of scopes. A name holds a stored variable, the placement of one that is split
// over servers, or a declared parameter. Thread-safe.
//
// Call the Prepare methods, Import and Clear through the commit point, with Extent::kNames or more.
class Variables {
 public:
  // Parameters that a Get has found, each with the index of its value in the reply.
  using FoundParameters = std::vector<std::pair<size_t, ParameterPtr>>;

  explicit Variables(WaitQueue& waiting) : waiting_(waiting) {}

  // The changes add their results to `response`.
  absl::StatusOr<Change> PreparePut(PutCommand& put, v1::Response& response);
  absl::StatusOr<Change> PrepareDelete(const DeleteCommand& command, v1::Response& response);
  // Changes nothing if the name is taken.
  Change PrepareAdd(ParameterPtr parameter);

  // Fills the call's reply with all that it asks for but the values of `parameters`. If a variable
  // is not there yet, parks the call instead, and returns false.
  absl::StatusOr<bool> Collect(const CallPtr& call, const GetCommand& get,
                               const WaitQueue::Resume& again, FoundParameters& parameters);
  void List(const std::string& scope, Placements& placements) const;

  // NOT_FOUND if the name is free. With a waiter, that instead parks it and returns null.
  absl::StatusOr<ParameterPtr> FindParameter(const std::string& name,
                                             const WaitQueue::Waiter* waiter = nullptr);
  std::vector<ParameterPtr> Parameters() const;

  // After a commit, these wake the calls that wait for that name, or for a parameter's next
  // version.
  void WakeWaitersFor(std::string_view name);
  void WakeWaitersForUpdates();

  size_t size() const { return size_; }
  // Whether a table creates a row only after several lookups of its id.
  bool counts_sightings() const { return counts_sightings_; }

  void Export(ServerImage& image) const;
  // Replaces what has the same names.
  void Import(const ServerImage& image);
  void Clear();

 private:
  using Split = std::shared_ptr<v1::Placement>;

  struct Entry {
    uint64_t Version() const;
    v1::Placement Locate(const std::string& name) const;

    std::variant<Variable, Split, ParameterPtr> content;
    uint64_t puts = 0;
  };

  void SetParameter(const ParameterPtr& parameter) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status ExplainWait(const GetCommand& get, absl::Duration waited) const;

  WaitQueue& waiting_;
  std::atomic<size_t> size_ = 0;
  std::atomic<bool> counts_sightings_ = false;

  mutable Mutex mutex_;
  PathMap<Entry> entries_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
