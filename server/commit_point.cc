#include "server/commit_point.h"

#include "core/status.h"
#include "core/thread/parallel.h"

namespace sluice {

absl::Status CommitPoint::Commit(Extent extent, Prepare prepare) {
  // Backups repeat the changes one at a time, so their result must not depend on an interleaving.
  if (extent == Extent::kParameters && journal_.enabled()) extent = Extent::kStep;
  // The change outlives the locks, so that what it has replaced is freed after them.
  Change change;
  {
    const Locks locks = Lock(extent);
    ASSIGN_OR_RETURN(change, prepare());
    if (change == nullptr) return absl::OkStatus();
    // Counted first, so that whoever sees any effect of the change also sees a new number.
    ++sequence_;
    // The stamp changes afterwards too, since a reader may take it before the change has its locks.
    const int seen_by_readers = extent != Extent::kUses ? 1 : 0;
    stamp_ += seen_by_readers;
    change();
    stamp_ += seen_by_readers;
  }
  if (listener_) listener_();
  return absl::OkStatus();
}

absl::Status CommitPoint::CommitCalls(Extent extent, Journal::Calls calls, Prepare prepare) {
  if (!journal_.enabled()) return Commit(extent, prepare);
  // A backup finds the parameters by their names, so those must stand still too.
  if (extent != Extent::kNames) extent = Extent::kEverything;
  return Commit(extent, [&]() -> absl::StatusOr<Change> {
    ASSIGN_OR_RETURN(Change change, prepare());
    // With nothing to change, preparing may still have left a note that backups need.
    if (change == nullptr) {
      journal_.WriteCalls(calls);
      journal_.NoteAnswers(calls);
      return change;
    }
    return [this, calls, change = std::move(change)]() mutable {
      journal_.WriteCalls(calls);
      change();
      journal_.NoteAnswers(calls);
    };
  });
}

CommitPoint::Locks CommitPoint::Lock(Extent extent) {
  Locks locks;
  if (extent == Extent::kParameters || extent == Extent::kUses) {
    locks.some_parameters = std::shared_lock(parameters_);
  } else if (extent != Extent::kNames) {
    locks.all_parameters = std::unique_lock(parameters_);
  }
  if (extent == Extent::kNames || extent == Extent::kEverything) {
    locks.names = std::unique_lock(names_);
  }
  return locks;
}

absl::StatusOr<std::vector<std::unique_ptr<PreparedChange>>> CommitPoint::PrepareEach(
    ThreadPool* pool, int64_t count,
    absl::FunctionRef<absl::StatusOr<std::unique_ptr<PreparedChange>>(int64_t)> prepare) {
  const auto lock = count > 1 ? std::unique_lock(gathering_) : std::unique_lock<std::mutex>();
  std::vector<std::unique_ptr<PreparedChange>> changes(count);
  RETURN_IF_ERROR(RunTasks(pool, count, [&](int64_t i) {
    ASSIGN_OR_RETURN(changes[i], prepare(i));
    return absl::OkStatus();
  }));
  std::erase(changes, nullptr);
  return changes;
}

void CommitEach(const std::vector<std::unique_ptr<PreparedChange>>& changes, ThreadPool& pool,
                bool in_parallel) {
  RunTasks(in_parallel ? &pool : nullptr, std::ssize(changes), [&](int64_t i) {
    changes[i]->Commit(pool);
    return absl::OkStatus();
  }).IgnoreError();
}

}  // namespace sluice
