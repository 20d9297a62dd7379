#pragma once

#include "absl/status/statusor.h"
#include "core/gpu/gpu.h"
#include "executor/ops/kernels.h"
#include "sluice/program.h"

// Runs arithmetic where an op is: at once on the CPU, or queued on the op's stream.
namespace sluice::ops {

// A float32 tensor seen in two dimensions.
struct Matrix {
  Matrix() = default;
  explicit Matrix(const LoDTensor& tensor);

  Matrix Transposed() const;
  Grid grid() const { return {rows, columns}; }
  int64_t size() const { return rows * columns; }

  float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;
  bool transposed = false;  // The memory holds [columns, rows].
};

inline constexpr int64_t kAnySize = -1;

// These check an input's kind, dtype, place and shape.
absl::StatusOr<const LoDTensor*> InputTensor(const OpContext& context, int input, DType dtype,
                                             Place place);
absl::StatusOr<Matrix> InputMatrix(const OpContext& context, int input, int64_t rows = kAnySize,
                                   int64_t columns = kAnySize);

absl::StatusOr<Matrix> OutputMatrix(OpContext& context, int output, int64_t rows, int64_t columns);

template <typename Kernel>
absl::Status Launch([[maybe_unused]] const OpContext& context, Grid grid, const Kernel& kernel) {
#if SLUICE_WITH_CUDA
  if (context.place().is_cuda()) {
    return gpu::Check(LaunchOnGpu(kernel, grid, context.stream()), "launch a kernel");
  }
#endif
  // A local copy tells the compiler that no store in the loop changes the kernel's fields.
  const Kernel local = kernel;
  for (int64_t row = 0; row < grid.rows; ++row) {
    for (int64_t column = 0; column < grid.columns; ++column) local(row, column);
  }
  return absl::OkStatus();
}

absl::Status Clear(const OpContext& context, Matrix matrix);
// `sums` has an element for each column.
absl::Status SumRows(const OpContext& context, Matrix matrix, Matrix sums);
// product = a * b. At most one of the two is transposed.
absl::Status Multiply(const OpContext& context, Matrix a, Matrix b, Matrix product);

// These are Multiply's two implementations. No size may be 0. cuBLAS is loaded on first use.
void MultiplyWithEigen(Matrix a, Matrix b, Matrix product);
absl::Status MultiplyWithCublas(int device, Stream stream, Matrix a, Matrix b, Matrix product);

}  // namespace sluice::ops
