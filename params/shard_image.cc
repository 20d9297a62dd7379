#include "params/shard_image.h"

#include <algorithm>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/optimizers.h"
#include "params/sum.h"
#include "params/table_options.h"

namespace sluice {

absl::StatusOr<ShardImage> ShardImage::Allocate(int64_t rows, int64_t candidates, int64_t stride) {
  ShardImage image;
  ASSIGN_OR_RETURN(image.ids, LoDTensor::Allocate(DType::kInt64, {rows}));
  ASSIGN_OR_RETURN(image.idle, LoDTensor::Allocate(DType::kInt32, {rows}));
  ASSIGN_OR_RETURN(image.rows, LoDTensor::Allocate(DType::kFloat32, {rows, stride}));
  ASSIGN_OR_RETURN(image.candidates,
                   LoDTensor::Allocate(DType::kInt64, {candidates, kNumbersOfCandidate}));
  return image;
}

absl::Status ShardImage::Check(const TableOptions& options) const {
  const int64_t count = ids.numel();
  const int64_t stride = params::StrideOf(options);
  const auto is = [](const LoDTensor& tensor, DType dtype, const Dims& dims) {
    return tensor.dtype() == dtype && tensor.dims() == dims;
  };
  if (is(ids, DType::kInt64, {count}) && is(idle, DType::kInt32, {count}) &&
      is(rows, DType::kFloat32, {count, stride}) &&
      is(candidates, DType::kInt64,
         {candidates.numel() / kNumbersOfCandidate, kNumbersOfCandidate})) {
    return params::CheckHeight(ids.span<const int64_t>(), options.height);
  }
  return InvalidArgument("the shard does not fit a table with ", stride, " floats a row");
}

// The last entry takes the place of one that goes, so that most stay where they are.
void ShardImage::Filter(absl::FunctionRef<bool(int64_t)> keep) {
  const auto compact = [&](std::initializer_list<LoDTensor*> tensors) {
    const LoDTensor& keys = **tensors.begin();
    const int64_t* first_key = keys.span<const int64_t>().data();
    const int64_t key_stride = RowWidth(keys.dims());
    const int64_t before = RowCount(keys.dims());
    int64_t count = before;
    for (int64_t i = count - 1; i >= 0; --i) {
      if (keep(first_key[i * key_stride]) || i == --count) continue;
      for (const LoDTensor* tensor : tensors) {
        std::byte* data = tensor->buffer().data();
        const size_t row_bytes = tensor->buffer().size() / before;
        std::copy_n(data + count * row_bytes, row_bytes, data + i * row_bytes);
      }
    }
    for (LoDTensor* tensor : tensors) *tensor = SliceRows(*tensor, 0, count);
  };
  compact({&ids, &idle, &rows});
  compact({&candidates});
}

void ShardImage::AddIdleSteps(uint32_t steps) {
  for (uint32_t& of_row : idle.span<uint32_t>()) of_row += steps;
  const std::span<uint64_t> numbers = candidates.span<uint64_t>();
  for (size_t i = kNumbersOfCandidate - 1; i < numbers.size(); i += kNumbersOfCandidate) {
    numbers[i] += steps;
  }
}

absl::StatusOr<ShardImage> ShardImage::WithFreshState(const TableOptions& options) const {
  const int64_t stride = params::StrideOf(options);
  const float initial = params::LayoutFor(options.optimizer, options.width).initial;
  ShardImage fresh = *this;
  ASSIGN_OR_RETURN(fresh.rows, LoDTensor::Allocate(DType::kFloat32, {ids.numel(), stride}));
  const float* from = rows.span<const float>().data();
  float* to = fresh.rows.span<float>().data();
  for (int64_t i = 0; i < ids.numel(); ++i, from += rows.dims()[1], to += stride) {
    std::fill(std::copy_n(from, options.width, to), to + stride, initial);
  }
  return fresh;
}

}  // namespace sluice
