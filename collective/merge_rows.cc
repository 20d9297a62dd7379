#include "collective/merge_rows.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>
#include <vector>

#include "collective/backend/arithmetic.h"
#include "collective/row_sums.h"
#include "core/gpu/gpu.h"
#include "core/status.h"
#include "core/tensor/merge_rows.h"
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

// Puts the distinct ids in rising order, and has the positions follow them.
void SortIds(DistinctIds& distinct) {
  std::vector<std::pair<int64_t, uint32_t>> sorted(distinct.ids.size());
  for (uint32_t i = 0; i < sorted.size(); ++i) sorted[i] = {distinct.ids[i], i};
  std::sort(sorted.begin(), sorted.end());
  std::vector<uint32_t> moved_to(sorted.size());
  for (uint32_t i = 0; i < sorted.size(); ++i) {
    distinct.ids[i] = sorted[i].first;
    moved_to[sorted[i].second] = i;
  }
  for (uint32_t& position : distinct.positions) position = moved_to[position];
}

absl::StatusOr<LoDTensor> SumRowsOnHost(const LoDTensor& value, std::span<const uint32_t> positions,
                                        const Dims& dims) {
  const Combine add = CombineFor({value.dtype(), ReduceOp::kSum});
  const size_t width = RowWidth(dims);
  const RowList list{value.buffer().data(), width * SizeOf(value.dtype()), positions.size()};
  const auto combine = [&](size_t, std::span<const RowPair> pairs) {
    for (const RowPair& row : pairs) {
      if (row.first) {
        std::memcpy(row.to, row.from, list.row_bytes);
      } else {
        add(row.to, row.to, row.from, width);
      }
    }
  };
  return MergeRows({&list, 1}, positions, value.dtype(), dims, combine, MemoryBudget(), nullptr);
}

// RowSums::order and then RowSums::starts, so that one copy takes both to a GPU.
std::vector<int64_t> PlanRowSums(std::span<const uint32_t> positions, size_t rows) {
  std::vector<int64_t> plan(positions.size() + rows + 1);
  const std::span<int64_t> starts = std::span(plan).subspan(positions.size());
  for (const uint32_t position : positions) ++starts[position + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int64_t> next(starts.begin(), starts.end());
  for (size_t i = 0; i < positions.size(); ++i)
    plan[next[positions[i]]++] = static_cast<int64_t>(i);
  return plan;
}

absl::StatusOr<LoDTensor> SumRowsOnGpu(const LoDTensor& value, std::span<const uint32_t> positions,
                                       const Dims& dims, Stream stream) {
  const Place place = value.place();
  ASSIGN_OR_RETURN(LoDTensor merged, LoDTensor::Allocate(value.dtype(), dims, place));
  if (merged.numel() == 0) return merged;
  ASSIGN_OR_RETURN(const LoDTensor plan,
                   LoDTensor::FromVector(PlanRowSums(positions, dims[0])).CopyTo(place, stream));
  const int64_t* order = plan.span<int64_t>().data();
  [[maybe_unused]] const RowSums sums = {ElementOf(value.dtype()),
                                         value.buffer().data(),
                                         merged.buffer().data(),
                                         order + positions.size(),
                                         order,
                                         dims[0],
                                         RowWidth(dims)};
#if SLUICE_WITH_CUDA
  const gpu::DeviceGuard guard(place.device);
  RETURN_IF_ERROR(guard.status());
  RETURN_IF_ERROR(gpu::Check(LaunchRowSums(sums, stream), "merge rows"));
#endif
  RETURN_IF_ERROR(gpu::Synchronize(place.device, stream));
  return merged;
}

}  // namespace

absl::StatusOr<SelectedRows> SortAndMergeRows(const SelectedRows& input, Stream stream) {
  const std::span<const int64_t> ids = input.rows();
  const LoDTensor& value = input.value();
  ASSIGN_OR_RETURN(DistinctIds distinct, FindDistinctIds({&ids, 1}, MemoryBudget()));
  SortIds(distinct);
  Dims dims = value.dims();
  dims[0] = std::ssize(distinct.ids);
  ASSIGN_OR_RETURN(LoDTensor merged, value.place().is_cuda()
                                         ? SumRowsOnGpu(value, distinct.positions, dims, stream)
                                         : SumRowsOnHost(value, distinct.positions, dims));
  // Values that came in pinned memory also leave in it.
  if (merged.place() != value.place()) {
    ASSIGN_OR_RETURN(merged, merged.CopyTo(value.place()));
  }
  return SelectedRows::Create({distinct.ids.begin(), distinct.ids.end()}, input.height(),
                              std::move(merged));
}

}  // namespace sluice::collective
