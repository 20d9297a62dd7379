#include <algorithm>

#include "core/gpu/scatter_kernel.h"

namespace sluice::gpu {
namespace {

__global__ void ScatterKernel(const float* rows, const int64_t* places, int64_t count,
                              int64_t width, float* into) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; at < count * width;
       at += stride) {
    into[places[at / width] * width + at % width] = rows[at];
  }
}

}  // namespace

int LaunchScatter(const float* rows, const int64_t* places, int64_t count, int64_t width,
                  float* into, cudaStream_t stream) {
  constexpr int kThreads = 256;
  const int64_t blocks = std::min<int64_t>((count * width - 1) / kThreads + 1, 1 << 16);
  ScatterKernel<<<static_cast<unsigned>(blocks), kThreads, 0, stream>>>(rows, places, count, width,
                                                                        into);
  return cudaGetLastError();
}

}  // namespace sluice::gpu
