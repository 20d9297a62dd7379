#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "core/memory/memory_budget.h"
#include "core/thread/mutex.h"
#include "params/dense.h"
#include "params/table.h"
#include "proto/sluice.pb.h"
#include "server/commit_point.h"

namespace sluice {

// This server's share of a parameter, which is a dense block or a table's shards, together with its
// declaration. Thread-safe.
class DeclaredParameter {
 public:
  // `values` holds a dense parameter's first values, and nothing for a table.
  static absl::StatusOr<std::shared_ptr<DeclaredParameter>> Create(
      v1::Declare declaration, std::vector<NamedVariable> values, int servers,
      const MemoryBudget& budget);

  // One that is `inherited`, from a checkpoint or an import, takes the settings of the next
  // declaration. Any other refuses a declaration that differs.
  DeclaredParameter(v1::Declare declaration, std::unique_ptr<Parameter> parameter, bool inherited);

  const std::string& name() const { return name_; }
  v1::Declare declaration() const;
  // A change of optimizer may replace the object. So whoever changes it gets it within the commit
  // point.
  std::shared_ptr<Parameter> parameter() const;
  // One of the two is null.
  std::shared_ptr<DenseBlock> dense() const {
    return is_table_ ? nullptr : std::static_pointer_cast<DenseBlock>(parameter());
  }
  std::shared_ptr<Table> table() const {
    return is_table_ ? std::static_pointer_cast<Table>(parameter()) : nullptr;
  }
  bool is_table() const { return is_table_; }

  // Whether nobody has declared it since it was restored or imported.
  bool awaits_declaration() const { return awaits_declaration_; }
  // Whether nobody has ever declared it, so that it has no optimizer.
  bool imported() const { return imported_; }
  // See Placement.optimizer_ticket.
  uint64_t optimizer_ticket() const { return optimizer_ticket_; }

  // For a backup, which has been loaded as if from a checkpoint. `original` is what
  // LocateWithOptimizer gave on the primary.
  void TakeHistory(const v1::Placement& original) {
    inherited_ = original.inherited();
    awaits_declaration_ = original.awaits_declaration();
    optimizer_ticket_ = original.optimizer_ticket();
  }

  // These two require the commit point's Extent::kStep.

  // Takes the settings of `other`, which must pass CheckShape, if it awaits a declaration. If that
  // is the declaration that it had, it also keeps what has been set while the job ran.
  absl::StatusOr<Change> PrepareRedeclare(const v1::Declare& other);
  absl::StatusOr<Change> PrepareSetOptimizer(const Optimizer& optimizer, uint64_t ticket,
                                             std::optional<uint64_t> restart_at);

  // The declared values are version 1.
  static uint64_t VersionAfter(uint64_t steps) { return steps + 1; }
  uint64_t version() const { return VersionAfter(parameter()->steps()); }
  // Whether no other server has a part.
  bool whole() const { return !is_table_ && parts_ == 1; }

  int64_t row_width() const { return row_width_; }

  // These say how `other` differs, if it does: in what no declaration can change, or in anything.
  absl::Status CheckShape(const v1::Declare& other) const;
  absl::Status CheckSame(const v1::Declare& other) const;
  // Whether a lookup of `ids` is in range.
  absl::Status CheckIds(std::span<const int64_t> ids) const;

  v1::Placement Locate() const;
  // With the optimizer too, which has to wait for an update that is under way.
  v1::Placement LocateWithOptimizer() const;
  // A dense part, or a table's rows as SelectedRows. `steps` is as in Parameter::ReadRows.
  absl::StatusOr<Variable> Read(uint64_t* steps = nullptr) const;

 private:
  // Gives the parameter a table's options, or else the optimizer alone.
  absl::StatusOr<Change> PrepareSettings(const TableOptions& settings,
                                         std::optional<uint64_t> restart_at = {});

  const std::string name_;
  const bool is_table_;
  std::atomic<bool> inherited_;
  const uint32_t parts_;
  const int64_t row_width_;
  // For a table, 0 is no bound.
  std::atomic<int64_t> height_;
  std::atomic<bool> awaits_declaration_;
  std::atomic<bool> imported_;
  std::atomic<uint64_t> optimizer_ticket_ = 0;

  mutable Mutex mutex_;
  v1::Declare declaration_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Parameter> parameter_ ABSL_GUARDED_BY(mutex_);
};

using ParameterPtr = std::shared_ptr<DeclaredParameter>;

}  // namespace sluice
