#pragma once

#include <memory>
#include <vector>

#include "server/commit_point.h"
#include "server/store/variables.h"

namespace sluice {

// One server's part of an edit that has passed its checks: what it does, and to which parameters.
// Not thread-safe.
class Edit {
 public:
  struct Dependencies {
    const MemoryBudget& budget;
    ThreadPool& pool;
    CommitPoint& commit_point;
    Variables& variables;
    // Room for the copies of what a snapshot holds.
    MemoryBudget::Reservation& spare;
  };

  // Finds the parameters, and checks the command against them. In RESERVE, a DROP or a change of
  // settings goes to every server, and so passes over the names that this one lacks.
  static absl::StatusOr<std::unique_ptr<Edit>> Check(const Dependencies& with, EditCommand command,
                                                     const Caller& caller);

  Edit(const Dependencies& with, EditCommand command, const Caller& caller)
      : with_(with),
        command_(std::move(command)),
        by_trainer_(caller.rank >= 0),
        funds_(with.budget) {}

  const std::vector<ParameterPtr>& targets() const { return targets_; }

  // Sets aside all that Commit needs, which then fails only if a target has been dropped.
  absl::Status Reserve();
  // Call it at most once, with the call that asks for it.
  absl::Status Commit(Call& call);

 private:
  bool ChangesSettings() const {
    return command_.kind == v1::Edit::SET_OPTIMIZER || command_.kind == v1::Edit::DECLARE;
  }
  absl::Status FindTargets();
  absl::Status CheckAgainst(const DeclaredParameter& target) const;
  absl::Status ReserveRows();
  absl::StatusOr<Change> Prepare(DeclaredParameter& target);
  // Puts what the edit does to that name before an error.
  absl::Status Explain(const absl::Status& status, const std::string& name) const;

  const Dependencies with_;
  EditCommand command_;
  const bool by_trainer_;
  std::vector<ParameterPtr> targets_;

  bool reserved_ = false;
  MemoryBudget::Reservation funds_;
  // The table comes first, since it must outlive its promise.
  std::shared_ptr<Table> promising_;
  RowPromise promise_;
};

}  // namespace sluice
