#include <cuda_runtime.h>

#include "kernels.h"

namespace sluice::ops {
namespace {

constexpr int kBlock = 256;
constexpr int kTile = 32;

template <typename Kernel>
__global__ void ForEachCell(Kernel kernel, Grid grid) {
  const int64_t cell = int64_t{blockIdx.x} * kBlock + threadIdx.x;
  if (cell < grid.rows * grid.columns) kernel(cell / grid.columns, cell % grid.columns);
}

// A block sums kTile columns. Each thread adds every kTile-th row of one column.
__global__ void SumColumnTile(const float* matrix, Grid grid, float* sums) {
  __shared__ float partial[kTile][kTile];
  const int64_t column = int64_t{blockIdx.x} * kTile + threadIdx.x;
  float sum = 0;
  if (column < grid.columns) {
    for (int64_t row = threadIdx.y; row < grid.rows; row += kTile) {
      sum += matrix[row * grid.columns + column];
    }
  }
  partial[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= grid.columns) return;
  for (int i = 1; i < kTile; ++i) sum += partial[i][threadIdx.x];
  sums[column] = sum;
}

}  // namespace

template <typename Kernel>
int LaunchOnGpu(const Kernel& kernel, Grid grid, CUstream_st* stream) {
  const auto blocks = static_cast<unsigned>((grid.rows * grid.columns + kBlock - 1) / kBlock);
  if (blocks > 0) ForEachCell<<<blocks, kBlock, 0, stream>>>(kernel, grid);
  return cudaGetLastError();
}

int SumRowsOnGpu(const float* matrix, Grid grid, float* sums, CUstream_st* stream) {
  const auto blocks = static_cast<unsigned>((grid.columns + kTile - 1) / kTile);
  if (blocks > 0) SumColumnTile<<<blocks, dim3(kTile, kTile), 0, stream>>>(matrix, grid, sums);
  return cudaGetLastError();
}

template int LaunchOnGpu(const CopyColumns&, Grid, CUstream_st*);
template int LaunchOnGpu(const PoolDeep&, Grid, CUstream_st*);
template int LaunchOnGpu(const PoolWide&, Grid, CUstream_st*);
template int LaunchOnGpu(const Unpool&, Grid, CUstream_st*);
template int LaunchOnGpu(const AddBias&, Grid, CUstream_st*);
template int LaunchOnGpu(const MaskInactive&, Grid, CUstream_st*);
template int LaunchOnGpu(const LogisticLoss&, Grid, CUstream_st*);
template int LaunchOnGpu(const LogisticSlope&, Grid, CUstream_st*);
template int LaunchOnGpu(const UpdateDense&, Grid, CUstream_st*);
template int LaunchOnGpu(const UpdateRows&, Grid, CUstream_st*);

}  // namespace sluice::ops
