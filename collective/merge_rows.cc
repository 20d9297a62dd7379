#include "collective/merge_rows.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "collective/backend/arithmetic.h"
#include "collective/row_sums.h"
#include "core/gpu/gpu.h"
#include "core/status.h"
#include "core/tensor/shape.h"

namespace sluice::collective {
namespace {

RowSums::Element ElementOf(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return RowSums::kBool;
    case DType::kInt16:
      return RowSums::kInt16;
    case DType::kInt32:
      return RowSums::kInt32;
    case DType::kInt64:
      return RowSums::kInt64;
    case DType::kFloat16:
      return RowSums::kFloat16;
    case DType::kBFloat16:
      return RowSums::kBFloat16;
    case DType::kFloat32:
      return RowSums::kFloat32;
    case DType::kFloat64:
      return RowSums::kFloat64;
    default:
      return RowSums::kInt8;
  }
}

void SumRowsOnHost(const RowSums& sums, DType dtype) {
  const Combine add = CombineFor({dtype, ReduceOp::kSum});
  const size_t bytes = sums.width * SizeOf(dtype);
  const auto source = [&](int64_t i) {
    return static_cast<const std::byte*>(sums.in) + sums.order[i] * bytes;
  };
  for (int64_t row = 0; row < sums.rows; ++row) {
    std::byte* const total = static_cast<std::byte*>(sums.out) + row * bytes;
    std::memcpy(total, source(sums.starts[row]), bytes);
    for (int64_t i = sums.starts[row] + 1; i < sums.starts[row + 1]; ++i) {
      add(total, total, source(i), sums.width);
    }
  }
}

absl::Status SumRowsOnGpu([[maybe_unused]] const RowSums& sums, int device, Stream stream) {
#if SLUICE_WITH_CUDA
  const gpu::DeviceGuard guard(device);
  RETURN_IF_ERROR(guard.status());
  RETURN_IF_ERROR(gpu::Check(LaunchRowSums(sums, stream), "merge rows"));
#endif
  return gpu::Synchronize(device, stream);
}

}  // namespace

absl::StatusOr<SelectedRows> MergeRows(const SelectedRows& input, Stream stream) {
  const std::span<const int64_t> ids = input.rows();
  const LoDTensor& value = input.value();
  std::vector<std::pair<int64_t, int64_t>> sorted(ids.size());
  for (size_t i = 0; i < ids.size(); ++i) sorted[i] = {ids[i], i};
  std::sort(sorted.begin(), sorted.end());

  // The order, then the starts, so that one copy takes both to a GPU.
  std::vector<int64_t> plan(ids.size());
  std::vector<int64_t> rows;
  for (size_t i = 0; i < sorted.size(); ++i) {
    plan[i] = sorted[i].second;
    if (!rows.empty() && rows.back() == sorted[i].first) continue;
    rows.push_back(sorted[i].first);
    plan.push_back(static_cast<int64_t>(i));
  }
  plan.push_back(static_cast<int64_t>(ids.size()));

  Dims dims = value.dims();
  dims[0] = static_cast<int64_t>(rows.size());
  ASSIGN_OR_RETURN(LoDTensor merged, LoDTensor::Allocate(value.dtype(), dims, value.place()));
  if (merged.numel() > 0) {
    LoDTensor indices = LoDTensor::FromVector(std::move(plan));
    const bool on_gpu = value.place().is_cuda();
    if (on_gpu) {
      ASSIGN_OR_RETURN(indices, indices.CopyTo(value.place(), stream));
    }
    const int64_t* order = indices.span<int64_t>().data();
    const RowSums sums = {ElementOf(value.dtype()),
                          value.buffer().data(),
                          merged.buffer().data(),
                          order + ids.size(),
                          order,
                          dims[0],
                          RowWidth(dims)};
    if (on_gpu) {
      RETURN_IF_ERROR(SumRowsOnGpu(sums, value.place().device, stream));
    } else {
      SumRowsOnHost(sums, value.dtype());
    }
  }
  return SelectedRows::Create(std::move(rows), input.height(), std::move(merged));
}

}  // namespace sluice::collective
