#include "params/bags.h"

#include <algorithm>

#include "core/status.h"
#include "params/sum.h"

namespace sluice {

absl::Status Bags::Check(int64_t ids) const {
  if (offsets.dtype() != DType::kInt64 || offsets.numel() == 0 || offsets.numel() > INT32_MAX) {
    return InvalidArgument("the offsets of bags must be int64, and one more than the bags");
  }
  const auto ends = offsets.span<const int64_t>();
  if (ends.front() != 0 || ends.back() != ids || !std::ranges::is_sorted(ends)) {
    return InvalidArgument("the offsets of bags must rise from 0 to the number of ids, ", ids);
  }
  if (weights.dtype() != DType::kFloat32 || (weights.numel() != 0 && weights.numel() != ids)) {
    return InvalidArgument("the weights of bags must be float32, and one for each id");
  }
  return absl::OkStatus();
}

namespace params {
namespace {

// SumListedRows into a new tensor, across `pool`.
absl::StatusOr<LoDTensor> SumLists(const RowPointers& rows, std::span<const uint32_t> sources,
                                   const float* weights, std::span<const int64_t> starts,
                                   const MemoryBudget& budget, ThreadPool& pool) {
  const int64_t count = std::ssize(starts) - 1;
  const int64_t width = rows.width;
  ASSIGN_OR_RETURN(LoDTensor sums, AllocateIn(budget, DType::kFloat32, {count, width}));
  const int64_t grain = RowGrain(width) * count / (std::ssize(sources) + 1) + 1;
  pool.ParallelFor(count, grain, [&](int64_t begin, int64_t end) {
    SumListedRows(rows.rows().data(), width, sources, weights,
                  starts.subspan(begin, end - begin + 1),
                  sums.span<float>().data() + begin * width);
  });
  return sums;
}

}  // namespace

absl::StatusOr<LoDTensor> PoolRows(const Bags& bags, const DistinctIds& distinct,
                                   const RowPointers& rows, const MemoryBudget& budget,
                                   ThreadPool& pool) {
  const float* weights = bags.weights.numel() > 0 ? bags.weights.span<float>().data() : nullptr;
  return SumLists(rows, distinct.positions, weights, bags.offsets.span<const int64_t>(), budget,
                  pool);
}

absl::StatusOr<SelectedRows> SpreadGradient(const Bags& bags, std::span<const int64_t> ids,
                                            const LoDTensor& gradient, const MemoryBudget& budget,
                                            ThreadPool& pool) {
  ASSIGN_OR_RETURN(const DistinctIds distinct, FindDistinctIds({&ids, 1}, budget, &pool));
  const int64_t count = std::ssize(ids);
  ASSIGN_OR_RETURN(const LoDTensor starts,
                   AllocateIn(budget, DType::kInt64, {std::ssize(distinct.ids) + 1}));
  ASSIGN_OR_RETURN(const LoDTensor order, AllocateIn(budget, DType::kInt64, {count}));
  ASSIGN_OR_RETURN(const LoDTensor sources, AllocateIn(budget, DType::kInt32, {count}));
  ASSIGN_OR_RETURN(const LoDTensor weights,
                   AllocateIn(budget, DType::kFloat32, {bags.weights.numel()}));
  const auto places = order.span<int64_t>();
  GroupByPosition(distinct.positions, starts.span<int64_t>(), places);
  // The positions have served, and give way to each id's bag.
  const std::span<uint32_t> bag_of = distinct.positions;
  const auto offsets = bags.offsets.span<const int64_t>();
  for (int64_t bag = 0; bag < bags.count(); ++bag) {
    std::fill(bag_of.begin() + offsets[bag], bag_of.begin() + offsets[bag + 1], bag);
  }
  std::ranges::transform(places, sources.span<uint32_t>().begin(),
                         [&](int64_t i) { return bag_of[i]; });
  float* factors = weights.numel() > 0 ? weights.span<float>().data() : nullptr;
  if (factors != nullptr) {
    std::ranges::transform(places, factors,
                           [given = bags.weights.span<float>()](int64_t i) { return given[i]; });
  }
  ASSIGN_OR_RETURN(const RowPointers rows, PointAtCopies(gradient, budget));
  ASSIGN_OR_RETURN(LoDTensor sums, SumLists(rows, sources.span<uint32_t>(), factors,
                                            starts.span<int64_t>(), budget, pool));
  return SelectedRows::Wrap(distinct.IdsAsTensor().buffer(), 0, std::move(sums));
}

}  // namespace params
}  // namespace sluice
