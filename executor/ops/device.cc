#include "executor/ops/device.h"

#include <algorithm>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice::ops {

Matrix::Matrix(const LoDTensor& tensor)
    : data(tensor.span<float>().data()),
      rows(RowCount(tensor.dims())),
      columns(RowWidth(tensor.dims())) {}

Matrix Matrix::Transposed() const {
  Matrix flipped = *this;
  std::swap(flipped.rows, flipped.columns);
  flipped.transposed = !transposed;
  return flipped;
}

absl::StatusOr<const LoDTensor*> InputTensor(const OpContext& context, int input, DType dtype,
                                             Place place) {
  const auto* tensor = std::get_if<LoDTensor>(&context.input(input));
  if (tensor == nullptr || tensor->dtype() != dtype ||
      tensor->place().is_cuda() != place.is_cuda()) {
    return InvalidArgument("input ", input, " must be a dense ", NameOf(dtype), " tensor on the ",
                           place.is_cuda() ? "GPU" : "host");
  }
  return tensor;
}

absl::StatusOr<Matrix> InputMatrix(const OpContext& context, int input, int64_t rows,
                                   int64_t columns) {
  ASSIGN_OR_RETURN(const LoDTensor* tensor,
                   InputTensor(context, input, DType::kFloat32, context.place()));
  const Matrix matrix(*tensor);
  if (rows == kAnySize) rows = matrix.rows;
  if (columns == kAnySize) columns = matrix.columns;
  if (matrix.rows != rows || matrix.columns != columns) {
    return InvalidArgument("input ", input, " has dims ", FormatDims(tensor->dims()), ", not ",
                           FormatDims({rows, columns}));
  }
  return matrix;
}

absl::StatusOr<Matrix> OutputMatrix(OpContext& context, int output, int64_t rows, int64_t columns) {
  ASSIGN_OR_RETURN(const LoDTensor tensor,
                   context.Allocate(output, DType::kFloat32, {rows, columns}));
  return Matrix(tensor);
}

absl::Status Clear(const OpContext& context, Matrix matrix) {
  if (context.place().is_cuda() && matrix.size() > 0) {
    return gpu::ZeroAsync(context.place().device, matrix.data, matrix.size() * sizeof(float),
                          context.stream());
  }
  std::fill_n(matrix.data, matrix.size(), 0.0F);
  return absl::OkStatus();
}

absl::Status SumRows(const OpContext& context, Matrix matrix, Matrix sums) {
#if SLUICE_WITH_CUDA
  if (context.place().is_cuda()) {
    return gpu::Check(SumRowsOnGpu(matrix.data, matrix.grid(), sums.data, context.stream()),
                      "launch a kernel");
  }
#endif
  RETURN_IF_ERROR(Clear(context, sums));
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const float* terms = matrix.data + row * matrix.columns;
    for (int64_t column = 0; column < matrix.columns; ++column) sums.data[column] += terms[column];
  }
  return absl::OkStatus();
}

absl::Status Multiply(const OpContext& context, Matrix a, Matrix b, Matrix product) {
  if (product.size() == 0 || a.columns == 0) return Clear(context, product);
#if SLUICE_WITH_CUDA
  if (context.place().is_cuda()) {
    return MultiplyWithCublas(context.place().device, context.stream(), a, b, product);
  }
#endif
  MultiplyWithEigen(a, b, product);
  return absl::OkStatus();
}

}  // namespace sluice::ops
