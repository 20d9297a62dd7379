#pragma once

#include <optional>

#include "sluice/tensor.h"

namespace sluice {

// Copies row i of `rows` to row places[i] of `into`. Fails with INVALID_ARGUMENT, having written
// nothing, if they do not fit each other. `rows` and `places` are in host memory.
//
// If `into` is on a GPU, that memory must be pinned, and `into` must be float32 that no kernel
// still uses. The copy is then only queued, on the stream that this returns.
absl::StatusOr<std::optional<Stream>> ScatterRows(const LoDTensor& rows, const LoDTensor& places,
                                                  const LoDTensor& into);

}  // namespace sluice
