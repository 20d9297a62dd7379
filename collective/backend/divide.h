#pragma once

#include <cstddef>

struct CUstream_st;

// Compiled by nvcc as C++17, so it includes no other header of the project.
namespace sluice::collective {

// Queues the division of `count` bfloat16 values, at least one, on the current GPU, which holds
// them. Each result is rounded once, as on the CPU. Returns a cudaError_t.
int LaunchDivideBFloat16(void* values, size_t count, size_t divisor, CUstream_st* stream);

}  // namespace sluice::collective
