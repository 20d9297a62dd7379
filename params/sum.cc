#include "params/sum.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <vector>

#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice::params {

absl::StatusOr<LoDTensor> AllocateIn(const MemoryBudget& budget, DType dtype, Dims dims) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ByteSize(dtype, dims));
  ASSIGN_OR_RETURN(Buffer buffer, budget.Allocate(bytes));
  return LoDTensor::Wrap(dtype, std::move(dims), std::move(buffer));
}

Term TermOf(const Gradient& gradient) {
  const auto* sparse = std::get_if<SelectedRows>(&gradient.value);
  const LoDTensor& values = sparse ? sparse->value() : std::get<LoDTensor>(gradient.value);
  return {values.buffer().data(), values.dtype(), gradient.weight};
}

uint64_t BytesOf(const Variable& gradient) {
  if (const auto* sparse = std::get_if<SelectedRows>(&gradient)) {
    return sparse->rows().size() * sizeof(int64_t) + sparse->value().buffer().size();
  }
  const auto* dense = std::get_if<LoDTensor>(&gradient);
  return dense != nullptr ? dense->buffer().size() : 0;
}

absl::Status CheckElements(const LoDTensor& values, ThreadPool* pool) {
  if (!IsTrainingFloat(values.dtype())) {
    return InvalidArgument("the gradient is ", NameOf(values.dtype()),
                           " but must be float32, float16 or bfloat16");
  }
  if (values.place().is_cuda()) return InvalidArgument("the gradient must be in host memory");
  std::atomic<bool> finite = true;
  auto check = [&](int64_t begin, int64_t end) {
    const std::byte* first = values.buffer().data() + begin * SizeOf(values.dtype());
    if (!ElementsFinite(first, values.dtype(), end - begin)) finite = false;
  };
  pool != nullptr ? pool->ParallelFor(values.numel(), 1 << 18, check) : check(0, values.numel());
  if (!finite) {
    return InvalidArgument("the gradient holds NaN or infinity",
                           values.dtype() == DType::kFloat16 ? " (float16 ends at 65504)" : "");
  }
  return absl::OkStatus();
}

absl::Status CheckSparse(const SelectedRows& gradient, int64_t width) {
  if (gradient.rows().empty()) return absl::OkStatus();
  if (const int64_t given = RowWidth(gradient.value().dims()); given != width) {
    return InvalidArgument("the gradient's rows have width ", given, " but must have width ",
                           width);
  }
  return CheckElements(gradient.value());
}

absl::Status CheckHeight(std::span<const int64_t> ids, int64_t height) {
  if (height == 0) return absl::OkStatus();
  for (const int64_t id : ids) {
    if (id < 0 || id >= height) return OutOfRange("row ", id, " is outside height ", height);
  }
  return absl::OkStatus();
}

absl::StatusOr<DistinctIds> Distinct(std::span<const std::span<const int64_t>> lists,
                                     const MemoryBudget& budget) {
  int64_t total = 0;
  for (const auto list : lists) total += std::ssize(list);
  if (total >= INT32_MAX) return ResourceExhausted(total, " ids are too many for one step");
  // Open addressing, at most a third full, so that most first probes settle the matter.
  const uint64_t capacity = std::bit_ceil<uint64_t>(3 * total + 2);
  const int shift = 64 - std::countr_zero(capacity);
  // Random, so that no set of ids is slow every time.
  static const uint64_t multiplier = RandomId();
  const auto home = [shift](int64_t id) { return Mix(id) * multiplier >> shift; };
  constexpr size_t kAhead = 16;

  DistinctIds result;
  ASSIGN_OR_RETURN(result.ids, AllocateIn(budget, DType::kInt64, {total}));
  ASSIGN_OR_RETURN(result.positions, AllocateIn(budget, DType::kInt64, {total}));
  ASSIGN_OR_RETURN(const Buffer scratch, budget.Allocate(capacity * sizeof(int32_t)));
  std::memset(scratch.data(), 0xff, scratch.size());
  auto* seen = reinterpret_cast<int32_t*>(scratch.data());
  int64_t* ids = result.ids.span<int64_t>().data();
  int64_t* position = result.positions.span<int64_t>().data();
  int32_t count = 0;
  for (const auto list : lists) {
    for (size_t i = 0; i < list.size(); ++i) {
      if (i + kAhead < list.size()) __builtin_prefetch(seen + home(list[i + kAhead]));
      const int64_t id = list[i];
      uint64_t at = home(id);
      while (seen[at] >= 0 && ids[seen[at]] != id) at = (at + 1) & (capacity - 1);
      if (seen[at] < 0) {
        ids[count] = id;
        seen[at] = count++;
      }
      *position++ = seen[at];
    }
  }
  result.ids = SliceRows(result.ids, 0, count);
  return result;
}

absl::StatusOr<MergedRows> MergeRows(std::span<const Gradient> gradients, int64_t width,
                                     const MemoryBudget& budget, ThreadPool& pool) {
  std::vector<std::span<const int64_t>> lists;
  for (const Gradient& gradient : gradients) {
    lists.push_back(std::get<SelectedRows>(gradient.value).rows());
  }
  ASSIGN_OR_RETURN(const DistinctIds distinct, Distinct(lists, budget));
  const int64_t count = distinct.ids.numel();
  if (gradients.size() == 1 && count == distinct.positions.numel()) {
    const LoDTensor& values = std::get<SelectedRows>(gradients[0].value).value();
    if (values.dtype() == DType::kFloat32) {
      return MergedRows{distinct.ids, values, gradients[0].weight};
    }
  }

  ASSIGN_OR_RETURN(LoDTensor sum, AllocateIn(budget, DType::kFloat32, {count, width}));
  // Each piece reads every position, so there is one piece a thread.
  const int64_t grain = std::max(RowGrain(width), count / (pool.size() + 1) + 1);
  pool.ParallelFor(count, grain, [&](int64_t begin, int64_t end) {
    float* rows = sum.span<float>().data() + begin * width;
    std::fill_n(rows, (end - begin) * width, kEmptySum);
    std::span<const int64_t> positions = distinct.positions.span<const int64_t>();
    for (size_t i = 0; i < gradients.size(); ++i) {
      AddRows(TermOf(gradients[i]), positions.first(lists[i].size()), width, begin, end, rows);
      positions = positions.subspan(lists[i].size());
    }
  });
  return MergedRows{distinct.ids, std::move(sum)};
}

}  // namespace sluice::params
