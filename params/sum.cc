#include "params/sum.h"

#include <atomic>

#include "absl/container/inlined_vector.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice::params {
namespace {

// Lists of up to this many gradients lie on the stack.
constexpr size_t kFewGradients = 8;

const LoDTensor& ValuesOf(const Gradient& gradient) { return *ElementsOf(gradient.value); }

absl::StatusOr<LoDTensor> SumElements(std::span<const Gradient> gradients,
                                      const MemoryBudget& budget, ThreadPool& pool) {
  // The piece of the sum stays in the cache while the terms are added to it.
  constexpr int64_t kGrain = 1 << 15;
  ASSIGN_OR_RETURN(LoDTensor sum,
                   AllocateIn(budget, DType::kFloat32, ValuesOf(gradients[0]).dims()));
  pool.ParallelFor(sum.numel(), kGrain, [&](int64_t begin, int64_t end) {
    float* const piece = sum.span<float>().data() + begin;
    std::fill_n(piece, end - begin, kEmptySum);
    for (const Gradient& gradient : gradients)
      AddElements(TermOf(gradient), begin, end - begin, piece);
  });
  return sum;
}

}  // namespace

absl::StatusOr<LoDTensor> AllocateIn(const MemoryBudget& budget, DType dtype, Dims dims) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, dims));
  ASSIGN_OR_RETURN(Buffer buffer, budget.Allocate(bytes));
  return LoDTensor::Wrap(dtype, std::move(dims), std::move(buffer));
}

absl::StatusOr<LoDTensor> ConvertIn(const MemoryBudget& budget, const LoDTensor& tensor, DType to) {
  if (tensor.dtype() == to) return tensor;
  ASSIGN_OR_RETURN(LoDTensor converted, AllocateIn(budget, to, tensor.dims()));
  ConvertElements(tensor.buffer().data(), tensor.dtype(), tensor.numel(), converted.buffer().data(),
                  to);
  return converted;
}

absl::StatusOr<RowPointers> PointAtCopies(LoDTensor rows, const MemoryBudget& budget) {
  const int64_t count = RowCount(rows.dims());
  const int64_t width = RowWidth(rows.dims());
  ASSIGN_OR_RETURN(Buffer list, budget.Allocate(count * sizeof(float*)));
  auto* pointers = reinterpret_cast<const float**>(list.data());
  for (int64_t i = 0; i < count; ++i) pointers[i] = rows.span<float>().data() + i * width;
  return RowPointers{std::move(list), width, std::move(rows)};
}

Term TermOf(const Gradient& gradient) {
  const LoDTensor& values = ValuesOf(gradient);
  return {values.buffer().data(), values.dtype(), gradient.weight};
}

uint64_t BytesOf(const Variable& gradient) {
  if (const auto* sparse = std::get_if<SelectedRows>(&gradient)) {
    return sparse->rows().size() * sizeof(int64_t) + sparse->value().buffer().size();
  }
  const auto* dense = std::get_if<LoDTensor>(&gradient);
  return dense != nullptr ? dense->buffer().size() : 0;
}

absl::Status CheckElements(const LoDTensor& values, ElementCheck how) {
  if (!IsTrainingFloat(values.dtype())) {
    return InvalidArgument("the gradient is ", NameOf(values.dtype()),
                           " but must be float32, float16 or bfloat16");
  }
  if (values.place().is_cuda()) return InvalidArgument("the gradient must be in host memory");
  if (how.known_finite) return absl::OkStatus();
  std::atomic<bool> finite = true;
  auto check = [&](int64_t begin, int64_t end) {
    const std::byte* first = values.buffer().data() + begin * SizeOf(values.dtype());
    if (!ElementsFinite(first, values.dtype(), end - begin)) finite = false;
  };
  how.pool != nullptr ? how.pool->ParallelFor(values.numel(), 1 << 18, check)
                      : check(0, values.numel());
  if (!finite) {
    return InvalidArgument("the gradient holds NaN or infinity",
                           values.dtype() == DType::kFloat16 ? " (float16 ends at 65504)" : "");
  }
  return absl::OkStatus();
}

absl::Status CheckSparse(const SelectedRows& gradient, int64_t width, ElementCheck how) {
  if (gradient.rows().empty()) return absl::OkStatus();
  if (const int64_t given = RowWidth(gradient.value().dims()); given != width) {
    return InvalidArgument("the gradient's rows have width ", given, " but must have width ",
                           width);
  }
  return CheckElements(gradient.value(), how);
}

absl::Status CheckHeight(std::span<const int64_t> ids, int64_t height) {
  if (height == 0) return absl::OkStatus();
  // A loop without branches is several times as fast. Only an id outside sets the sign bit.
  uint64_t signs = 0;
  for (const uint64_t id : ids) signs |= id | (height - 1 - id);
  if (signs >> 63 == 0) return absl::OkStatus();
  for (const int64_t id : ids) {
    if (id < 0 || id >= height) return OutOfRange("row ", id, " is outside height ", height);
  }
  return absl::OkStatus();
}

absl::StatusOr<LoDTensor> SumRows(std::span<const Gradient> gradients,
                                  std::span<const uint32_t> positions, Dims dims,
                                  const MemoryBudget& budget, ThreadPool* pool) {
  const size_t width = RowWidth(dims);
  absl::InlinedVector<RowList, kFewGradients> lists;
  for (const Gradient& gradient : gradients) {
    const LoDTensor& values = ValuesOf(gradient);
    lists.push_back({values.buffer().data(), width * SizeOf(values.dtype()),
                     static_cast<size_t>(RowCount(values.dims()))});
  }
  const auto combine = [&](size_t list, std::span<const RowPair> pairs) {
    SumRowPairs(ValuesOf(gradients[list]).dtype(), gradients[list].weight, width, pairs);
  };
  return MergeRows(lists, positions, DType::kFloat32, std::move(dims), combine, budget, pool);
}

absl::StatusOr<MergedRows> MergeGradients(std::span<const Gradient> gradients, int64_t width,
                                          const MemoryBudget& budget, ThreadPool& pool) {
  absl::InlinedVector<std::span<const int64_t>, kFewGradients> lists;
  for (const Gradient& gradient : gradients) {
    lists.push_back(std::get<SelectedRows>(gradient.value).rows());
  }
  ASSIGN_OR_RETURN(DistinctIds distinct, FindDistinctIds(lists, budget, &pool));
  if (gradients.size() == 1 && !distinct.has_repeats()) {
    const LoDTensor& values = ValuesOf(gradients[0]);
    if (values.dtype() == DType::kFloat32) {
      return MergedRows{std::move(distinct), values.buffer(), gradients[0].weight};
    }
  }
  ASSIGN_OR_RETURN(const LoDTensor sum, SumRows(gradients, distinct.positions,
                                                {std::ssize(distinct.ids), width}, budget, &pool));
  return MergedRows{std::move(distinct), sum.buffer()};
}

absl::Status SumGradients(std::vector<Gradient>& gradients, int64_t width,
                          const MemoryBudget& budget, ThreadPool& pool) {
  const size_t dense = std::ranges::count_if(gradients, [](const Gradient& gradient) {
    return std::holds_alternative<LoDTensor>(gradient.value);
  });
  if (gradients.size() < 2 || (dense != 0 && dense != gradients.size())) return absl::OkStatus();
  Gradient sum;
  if (dense != 0) {
    ASSIGN_OR_RETURN(sum.value, SumElements(gradients, budget, pool));
  } else {
    ASSIGN_OR_RETURN(const MergedRows merged, MergeGradients(gradients, width, budget, pool));
    const Dims dims = {std::ssize(merged.distinct.ids), width};
    ASSIGN_OR_RETURN(LoDTensor rows, LoDTensor::Wrap(DType::kFloat32, dims, merged.values));
    ASSIGN_OR_RETURN(sum.value, SelectedRows::Wrap(merged.distinct.IdsAsTensor().buffer(),
                                                   /*height=*/0, std::move(rows)));
  }
  gradients = {std::move(sum)};
  return absl::OkStatus();
}

}  // namespace sluice::params
