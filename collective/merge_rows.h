#pragma once

#include "absl/status/statusor.h"
#include "sluice/variable.h"

namespace sluice::collective {

// The distinct rows in rising order, each with the sum of its values in the order given. Works
// where the values are, after the work on `stream`, and returns a finished result.
absl::StatusOr<SelectedRows> SortAndMergeRows(const SelectedRows& input, Stream stream);

}  // namespace sluice::collective
