#pragma once

#include <atomic>
#include <deque>
#include <list>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "core/path.h"
#include "server/commit_point.h"
#include "server/image.h"
#include "server/session/wait_queue.h"
#include "server/store/earlier_versions.h"

namespace sluice {

// The server's tree of scopes. A name holds a stored variable, the placement of one that is split
// over servers, or a declared parameter. Thread-safe.
//
// Call the Prepare methods and Clear through the commit point, with Extent::kNames or more.
class Variables {
 public:
  // Parameters that a Get has found, each with the index of its value in the reply.
  using FoundParameters = std::vector<std::pair<size_t, ParameterPtr>>;

  Variables(MemoryBudget budget, WaitQueue& waiting, EarlierVersions& earlier)
      : budget_(std::move(budget)), waiting_(waiting), earlier_(earlier) {}

  // The changes add their results to `response`.
  absl::StatusOr<Change> PreparePut(PutCommand& put, v1::Response& response);
  absl::StatusOr<Change> PrepareDelete(const DeleteCommand& command, v1::Response& response);
  // Changes nothing if the name is taken.
  absl::StatusOr<Change> PrepareAdd(ParameterPtr parameter);
  // Requires a name that holds a parameter.
  Change PrepareDrop(const std::string& name);

  // Fills the call's reply with all that it asks for but the values of `parameters`. If a variable
  // is not there yet, parks the call instead, and returns false.
  absl::StatusOr<bool> Collect(const CallPtr& call, const GetCommand& get,
                               const WaitQueue::Resume& again, FoundParameters& parameters);
  void List(const std::string& scope, Placements& placements) const;
  // 0 unless the name holds a split variable.
  uint64_t UploadOf(const std::string& name) const;

  // NOT_FOUND if the name is free. With a waiter, that instead parks it and returns null.
  absl::StatusOr<ParameterPtr> FindParameter(const std::string& name,
                                             const WaitQueue::Waiter* waiter = nullptr);
  std::vector<ParameterPtr> Parameters() const;
  // False once it has been dropped, even if its name has been declared again.
  bool Holds(const ParameterPtr& parameter) {
    return FindParameter(parameter->name()).value_or(nullptr) == parameter;
  }
  // NOT_FOUND if the name held a parameter that was dropped lately, so that nobody should wait for
  // its declaration.
  absl::Status CheckNotDropped(const std::string& name) const;

  // After a commit, these wake the calls that wait for that name, or for a parameter's next
  // version.
  void WakeWaitersFor(std::string_view name);
  void WakeWaitersForUpdates();

  size_t size() const { return size_; }
  // Whether a table creates a row only after several lookups of its id.
  bool counts_sightings() const { return counts_sightings_; }
  void NoteDeclaration(const v1::Declare& declaration) {
    if (declaration.table().admit_after() > 1) counts_sightings_ = true;
  }

  void Export(ServerImage& image) const;
  // Replaces what has the same names.
  absl::StatusOr<Change> PrepareImport(const ServerImage& image);
  void Clear();
  // For a backup: what an image does not have.
  void ExportLive(v1::CopyState& state) const;
  void ImportLive(const v1::CopyState& state);

 private:
  using Split = std::shared_ptr<v1::Placement>;

  struct Entry {
    uint64_t Version() const;
    v1::Placement Locate(const std::string& name) const;
    uint64_t upload() const;
    // Whether only dropping it frees the name. What was imported whole and never declared may
    // have been a stored variable before its export.
    bool is_parameter() const;

    std::variant<Variable, Split, ParameterPtr> content;
    // 0 in an entry that was only just made for a new name.
    uint64_t puts = 0;
    MemoryBudget::Lease description;
  };

  absl::StatusOr<Entry> NewEntry(const std::string& name, Variable value) const;
  absl::StatusOr<Entry> NewEntry(const v1::Placement& split) const;
  absl::StatusOr<Entry> NewEntry(const ParameterPtr& parameter) const;
  void Set(const std::string& name, Entry entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Notes that `replaced` has given way to a version with that upload, if either of them is split.
  void Supersede(const std::string& name, Entry& replaced, uint64_t upload,
                 const SaveReports& reports, v1::Response& response);
  // What `name` reads as, or null. If its upload is lost, that is an earlier version, held in
  // `spare`.
  const Entry* FindReadable(const std::string& name, const GetCommand& get,
                            const std::string*& path, std::list<Entry>& spare) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckNotDroppedLocked(const std::string& name) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status ExplainWait(const GetCommand& get, absl::Duration waited) const;

  const MemoryBudget budget_;
  WaitQueue& waiting_;
  EarlierVersions& earlier_;
  std::atomic<size_t> size_ = 0;
  std::atomic<bool> counts_sightings_ = false;

  mutable Mutex mutex_;
  PathMap<Entry> entries_ ABSL_GUARDED_BY(mutex_);
  // The hashes of the names, the newest last.
  std::deque<uint64_t> dropped_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
