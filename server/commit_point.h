#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/hash.h"
#include "core/thread/fair_shared_mutex.h"
#include "params/parameter.h"
#include "server/replication/journal.h"

namespace sluice {

// A change that has passed every check and holds all the memory that it needs. Calling it makes the
// change, and cannot fail. Dropping it instead changes nothing. An empty one has nothing to change.
using Change = absl::AnyInvocable<void()>;

// The one way to change anything that a checkpoint holds. So a refusal leaves no trace, a snapshot
// has each change whole or not at all, and one number tells whether anything has changed.
// Thread-safe.
class CommitPoint {
 public:
  // What a change touches, which decides what may run beside it.
  enum class Extent {
    // Names: stored variables, uploads, publications, declarations. These run one at a time.
    kNames,
    // Some parameters, or a trainer's progress. These run beside each other and beside readers, and
    // each parameter's own locks keep it whole.
    kParameters,
    // The same, for what lookups record in their tables. Every row reads as it did before.
    kUses,
    // A synchronous step. It runs alone among parameters, so that a reader sees one step of all.
    kStep,
    // A return to a checkpoint.
    kEverything,
  };

  using Prepare = absl::FunctionRef<absl::StatusOr<Change>()>;

  struct Locks {
    std::unique_lock<FairSharedMutex> all_parameters;
    std::shared_lock<FairSharedMutex> some_parameters;
    std::unique_lock<std::mutex> names;
  };

  // Runs `prepare` and then the change that it returns, with no change of a conflicting extent in
  // between. If `prepare` fails, nothing has changed. Neither may finish a call.
  // The change must begin by writing its entry to the journal.
  absl::Status Commit(Extent extent, Prepare prepare);
  // The same for a change that backups make by serving the same calls. This writes the entry.
  absl::Status CommitCalls(Extent extent, Journal::Calls calls, Prepare prepare);
  absl::Status CommitCall(Extent extent, Call& call, Prepare prepare) {
    return CommitCalls(extent, std::array{&call}, prepare);
  }

  Journal& journal() { return journal_; }

  // For a reader: keeps out the changes that conflict with that extent.
  Locks Lock(Extent extent);

  // Calls prepare(i) for `count` parameters, across `pool` if that is not null, and leaves out the
  // results that are null. Whoever locks several parameters beside other changes does so here.
  absl::StatusOr<std::vector<std::unique_ptr<PreparedChange>>> PrepareEach(
      ThreadPool* pool, int64_t count,
      absl::FunctionRef<absl::StatusOr<std::unique_ptr<PreparedChange>>(int64_t)> prepare);

  // Counts the changes so far.
  uint64_t sequence() const { return sequence_; }
  // Differs after each change that a lookup could see, and from server to server. Take it before
  // reading: while it stays the same, what was read is still current.
  uint64_t stamp() const { return stamp_; }

  // `listener` runs after each change, with no lock held. Set it before the first.
  void set_listener(std::function<void()> listener) { listener_ = std::move(listener); }

 private:
  FairSharedMutex parameters_;
  std::mutex names_;
  // Only its holder waits for one parameter while it has locked another, so any order will do.
  std::mutex gathering_;
  std::atomic<uint64_t> sequence_ = 0;
  std::atomic<uint64_t> stamp_ = RandomId();
  std::function<void()> listener_;
  Journal journal_;
};

// Commits what PrepareEach gave: side by side if `in_parallel`, and each across `pool`.
void CommitEach(const std::vector<std::unique_ptr<PreparedChange>>& changes, ThreadPool& pool,
                bool in_parallel);

}  // namespace sluice
