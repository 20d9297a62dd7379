#include <cuda_bf16.h>

#include <algorithm>

#include "collective/backend/divide.h"

namespace sluice::collective {
namespace {

__global__ void DivideKernel(__nv_bfloat16* values, size_t count, float divisor) {
  const size_t stride = size_t{gridDim.x} * blockDim.x;
  for (size_t at = size_t{blockIdx.x} * blockDim.x + threadIdx.x; at < count; at += stride) {
    values[at] = __float2bfloat16(__bfloat162float(values[at]) / divisor);
  }
}

}  // namespace

int LaunchDivideBFloat16(void* values, size_t count, size_t divisor, cudaStream_t stream) {
  constexpr int kThreads = 256;
  const auto blocks = static_cast<unsigned>(std::min<size_t>((count - 1) / kThreads + 1, 1 << 16));
  DivideKernel<<<blocks, kThreads, 0, stream>>>(static_cast<__nv_bfloat16*>(values), count,
                                                static_cast<float>(divisor));
  return cudaGetLastError();
}

}  // namespace sluice::collective
