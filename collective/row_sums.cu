#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "collective/row_sums.h"

namespace sluice::collective {
namespace {

// One thread adds up one element, in order, so the result has the same bits as the CPU's.
template <typename T, typename Wide>
__global__ void RowSumsKernel(RowSums sums) {
  const T* const in = static_cast<const T*>(sums.in);
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t at = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; at < sums.rows * sums.width;
       at += stride) {
    const int64_t row = at / sums.width;
    const int64_t column = at % sums.width;
    T total = in[sums.order[sums.starts[row]] * sums.width + column];
    for (int64_t i = sums.starts[row] + 1; i < sums.starts[row + 1]; ++i) {
      const T next = in[sums.order[i] * sums.width + column];
      total = static_cast<T>(static_cast<Wide>(total) + static_cast<Wide>(next));
    }
    static_cast<T*>(sums.out)[at] = total;
  }
}

template <typename T, typename Wide = T>
int LaunchFor(const RowSums& sums, cudaStream_t stream) {
  constexpr int kThreads = 256;
  const int64_t blocks = std::min<int64_t>((sums.rows * sums.width - 1) / kThreads + 1, 1 << 16);
  RowSumsKernel<T, Wide><<<static_cast<unsigned>(blocks), kThreads, 0, stream>>>(sums);
  return cudaGetLastError();
}

}  // namespace

int LaunchRowSums(const RowSums& sums, cudaStream_t stream) {
  switch (sums.element) {
    case RowSums::kBool:
      return LaunchFor<bool, int>(sums, stream);
    case RowSums::kInt8:
      return LaunchFor<uint8_t>(sums, stream);
    case RowSums::kInt16:
      return LaunchFor<uint16_t>(sums, stream);
    case RowSums::kInt32:
      return LaunchFor<uint32_t>(sums, stream);
    case RowSums::kInt64:
      return LaunchFor<uint64_t>(sums, stream);
    case RowSums::kFloat16:
      return LaunchFor<__half, float>(sums, stream);
    case RowSums::kBFloat16:
      return LaunchFor<__nv_bfloat16, float>(sums, stream);
    case RowSums::kFloat32:
      return LaunchFor<float>(sums, stream);
    case RowSums::kFloat64:
      return LaunchFor<double>(sums, stream);
  }
  return cudaErrorInvalidValue;
}

}  // namespace sluice::collective
