#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/learn/model.h"

namespace sluice::trainer {

// What a rank holds and the servers do not, as named tensors in host memory. Weights have the
// names that --save gives them, and optimizer state is in kResumeScope. Use it between steps.
struct LocalState {
  std::vector<std::string> Names() const;
  // Returns a copy of each variable in Names().
  absl::StatusOr<std::vector<NamedVariable>> Capture() const;
  // Requires that `saved` holds each variable in Names().
  absl::Status Restore(const Scope& saved) const;

  const Model& model;
  const std::vector<Place>& places;
  ParallelExecutor& executor;
  // Null when the table is on the servers.
  ops::LocalTable* table;
};

// Makes `table` hold the rows of `weights`, with fresh optimizer state.
absl::Status ImportWeights(const SelectedRows& weights, ops::LocalTable& table);

}  // namespace sluice::trainer
