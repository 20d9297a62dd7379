#pragma once

#include "sluice/tensor.h"

namespace sluice {

// Copies row i of `rows` to row places[i] of `into`, and waits. Fails with INVALID_ARGUMENT, having
// written nothing, if they do not fit each other. `rows` and `places` are in host memory. If `into`
// is on a GPU, that memory must be pinned, and `into` must be float32 that no kernel still uses.
absl::Status ScatterRows(const LoDTensor& rows, const LoDTensor& places, const LoDTensor& into);

}  // namespace sluice
