#pragma once

#include <cstdint>

struct CUstream_st;

// Compiled by nvcc as C++17, so it includes no other header of the project.
namespace sluice::gpu {

// Queues a copy of row i of `rows` to row places[i] of `into`, on the current GPU, which must be
// able to read the first two. Requires a row. Returns a cudaError_t.
int LaunchScatter(const float* rows, const int64_t* places, int64_t count, int64_t width,
                  float* into, CUstream_st* stream);

}  // namespace sluice::gpu
