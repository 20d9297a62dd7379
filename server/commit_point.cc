#include "server/commit_point.h"

#include "core/status.h"

namespace sluice {

absl::Status CommitPoint::Commit(Extent extent,
                                 absl::FunctionRef<absl::StatusOr<Change>()> prepare) {
  // The change outlives the locks, so that what it has replaced is freed after them.
  Change change;
  {
    const Locks locks = Lock(extent);
    ASSIGN_OR_RETURN(change, prepare());
    if (change == nullptr) return absl::OkStatus();
    // Counted first, so that whoever sees any effect of the change also sees a new number.
    ++sequence_;
    change();
  }
  if (listener_) listener_();
  return absl::OkStatus();
}

CommitPoint::Locks CommitPoint::Lock(Extent extent) {
  Locks locks;
  if (extent == Extent::kParameters) {
    locks.some_parameters = std::shared_lock(parameters_);
  } else if (extent != Extent::kNames) {
    locks.all_parameters = std::unique_lock(parameters_);
  }
  if (extent == Extent::kNames || extent == Extent::kEverything) {
    locks.names = std::unique_lock(names_);
  }
  return locks;
}

}  // namespace sluice
