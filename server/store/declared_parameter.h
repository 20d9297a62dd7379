#pragma once

#include <memory>
#include <span>
#include <vector>

#include "core/memory/memory_budget.h"
#include "params/dense.h"
#include "params/table.h"
#include "proto/sluice.pb.h"

namespace sluice {

// This server's share of a parameter, which is a dense block or a table's shards, together with the
// declaration that created it. Thread-safe.
class DeclaredParameter {
 public:
  // `values` holds a dense parameter's first values, and nothing for a table.
  static absl::StatusOr<std::shared_ptr<DeclaredParameter>> Create(
      v1::Declare declaration, std::vector<NamedVariable> values, int servers,
      const MemoryBudget& budget);

  DeclaredParameter(v1::Declare declaration, std::unique_ptr<Parameter> parameter)
      : declaration_(std::move(declaration)), parameter_(std::move(parameter)) {}

  const std::string& name() const { return declaration_.name(); }
  const v1::Declare& declaration() const { return declaration_; }
  Parameter& parameter() const { return *parameter_; }
  // One of the two is null.
  DenseBlock* dense() const { return dynamic_cast<DenseBlock*>(parameter_.get()); }
  Table* table() const { return dynamic_cast<Table*>(parameter_.get()); }

  // The declared values are version 1.
  static uint64_t VersionAfter(uint64_t steps) { return steps + 1; }
  uint64_t version() const { return VersionAfter(parameter_->steps()); }
  // Whether no other server has a part.
  bool whole() const { return dense() != nullptr && declaration_.parts() <= 1; }

  int64_t row_width() const;

  // Says how `other` differs from what was declared first, if it does.
  absl::Status CheckSame(const v1::Declare& other) const;
  // Whether a lookup of `ids` is in range.
  absl::Status CheckIds(std::span<const int64_t> ids) const;

  v1::Placement Locate() const;
  // A dense part, or a table's rows as SelectedRows. `steps` is as in Parameter::ReadRows.
  absl::StatusOr<Variable> Read(uint64_t* steps = nullptr) const;

 private:
  const v1::Declare declaration_;
  const std::unique_ptr<Parameter> parameter_;
};

using ParameterPtr = std::shared_ptr<DeclaredParameter>;

}  // namespace sluice
