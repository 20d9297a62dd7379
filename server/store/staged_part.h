#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/memory/memory_budget.h"
#include "sluice/variable.h"

namespace sluice {

// One server's part of one version of a variable. It never changes, and versions in which it is the
// same share it.
class StagedPart {
 public:
  // All of `value` counts as changed in the published version `changed`.
  static absl::StatusOr<std::shared_ptr<const StagedPart>> Create(const std::string& name,
                                                                  Variable value, uint64_t changed,
                                                                  const MemoryBudget& budget);
  // The same, but notes in which rows `value` differs from `before`, which may be null.
  static absl::StatusOr<std::shared_ptr<const StagedPart>> After(
      const std::shared_ptr<const StagedPart>& before, const std::string& name, Variable value,
      uint64_t version, const MemoryBudget& budget);

  const Variable& value() const { return value_; }
  // The published version in which any of it last changed.
  uint64_t changed() const { return changed_; }

  // What a reader that has version `since` needs: SelectedRows if few rows have changed, and
  // otherwise the value.
  absl::StatusOr<Variable> ChangesSince(uint64_t since, const MemoryBudget& budget) const;

 private:
  static absl::StatusOr<std::shared_ptr<StagedPart>> New(const std::string& name, Variable value,
                                                         uint64_t changed,
                                                         const MemoryBudget& budget);

  Variable value_;
  uint64_t changed_ = 0;
  // A uint64 for each row. Empty if all rows count as changed together.
  Buffer row_changed_;
  MemoryBudget::Lease description_;
};

using PartPtr = std::shared_ptr<const StagedPart>;

}  // namespace sluice
