#pragma once

#include <cstddef>

#include "collective/backend/backend.h"

// Reductions in host memory.
namespace sluice::collective {

// What follows requires a dtype that passes this.
absl::Status CheckArithmetic(DType dtype);

// out[i] = op(a[i], b[i]) for `count` elements. `out` may be `a` or `b`.
using Combine = void (*)(void* out, const void* a, const void* b, size_t count);

// For the mean this returns the sum. FinishMean divides afterwards.
Combine CombineFor(Reduction reduction);

// Turns the sum of `replicas` into the mean, if that is the reduction.
void FinishMean(const Buffer& sum, Reduction reduction, int replicas);

}  // namespace sluice::collective
