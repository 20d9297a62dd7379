#include "core/tensor/numbering.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/gpu/gpu.h"
#include "core/gpu/numbering_kernel.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/distinct_ids.h"
#include "core/tensor/shape.h"
#include "core/thread/parallel.h"

namespace sluice {
namespace {

absl::Status CheckIdCount(int64_t ids) {
  return ids < INT32_MAX ? absl::OkStatus() : ResourceExhausted(ids, " ids are too many at once");
}

// Returns where each list begins, and the end.
absl::StatusOr<std::vector<int64_t>> BoundsOfLists(const IdListsToNumber& lists) {
  std::vector<int64_t> bounds(lists.lengths.size() + 1);
  std::partial_sum(lists.lengths.begin(), lists.lengths.end(), bounds.begin() + 1);
  if (lists.ids.dtype() != DType::kInt64 || lists.out.dtype() != DType::kInt64 ||
      !std::ranges::is_sorted(bounds) || bounds.back() != lists.ids.numel() ||
      lists.out.numel() <= 3 * bounds.back()) {
    return InvalidArgument("the ids, their lengths and the output do not fit each other");
  }
  RETURN_IF_ERROR(CheckIdCount(bounds.back()));
  return bounds;
}

}  // namespace

NumberedLists NumberOnHost(const IdListsToNumber& lists, ThreadPool* pool) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> firsts, BoundsOfLists(lists));
  const int64_t count = std::ssize(lists.lengths);
  const int64_t total = firsts.back();
  std::vector<DistinctIds> found(count);
  RETURN_IF_ERROR(RunTasks(pool, count, [&](int64_t i) {
    const auto ids = lists.ids.span<const int64_t>().subspan(firsts[i], lists.lengths[i]);
    ASSIGN_OR_RETURN(found[i], FindDistinctIds({&ids, 1}, MemoryBudget(), pool));
    return absl::OkStatus();
  }));
  std::vector<LoDTensor> distinct;
  std::vector<int64_t> bases = {0};
  for (const DistinctIds& one : found) {
    distinct.push_back(one.IdsAsTensor());
    bases.push_back(bases.back() + std::ssize(one.ids));
  }
  int64_t* const places = lists.out.span<int64_t>().data();
  int64_t* const starts = places + 2 * total;
  starts[bases.back()] = total;
  RETURN_IF_ERROR(RunTasks(pool, count, [&](int64_t i) {
    const std::span<const uint32_t> positions = found[i].positions;
    const std::span order(places + total + firsts[i], positions.size());
    const std::span own_starts(starts + bases[i], found[i].ids.size());
    std::ranges::transform(positions, places + firsts[i],
                           [base = bases[i]](int64_t at) { return base + at; });
    GroupByPosition(positions, own_starts, order);
    for (const std::span<int64_t> indexes : {order, own_starts}) {
      std::ranges::for_each(indexes, [first = firsts[i]](int64_t& index) { index += first; });
    }
    return absl::OkStatus();
  }));
  return distinct;
}

#if SLUICE_WITH_CUDA

absl::StatusOr<size_t> GpuNumberingBytes(int device, int64_t ids, int64_t lists) {
  RETURN_IF_ERROR(CheckIdCount(ids));
  const gpu::DeviceGuard guard(device);
  RETURN_IF_ERROR(guard.status());
  size_t bytes = 0;
  RETURN_IF_ERROR(gpu::Check(gpu::MeasureNumberingScratch(std::max<int64_t>(ids, 1), lists, bytes),
                             "number ids"));
  return bytes;
}

NumberedLists NumberOnGpu(const IdListsToNumber& lists, const GpuNumberingOptions& options) {
  ASSIGN_OR_RETURN(const std::vector<int64_t> bounds, BoundsOfLists(lists));
  const int device = lists.ids.place().device;
  const int count = std::ssize(lists.lengths);
  const int total = bounds.back();
  const gpu::DeviceGuard guard(device);
  RETURN_IF_ERROR(guard.status());
  ASSIGN_OR_RETURN(const LoDTensor found,
                   LoDTensor::Allocate(DType::kInt64, {total + count}, Place::Pinned()));
  const std::span ends = found.span<int64_t>().subspan(total);
  std::ranges::fill(ends, 0);
  int64_t* const out = lists.out.span<int64_t>().data();
  std::vector<int32_t> layout(options.server_of_shard.begin(), options.server_of_shard.end());
  layout.resize(kShards);
  const int servers = std::ranges::max(layout) + 1;
  layout.insert(layout.end(), bounds.begin() + 1, bounds.end());
  const gpu::NumberingJob job = {
      .ids = lists.ids.span<const int64_t>().data(),
      .count = total,
      .id_bits =
          options.height > 0 ? static_cast<int>(std::bit_width<uint64_t>(options.height)) : 64,
      .layout = layout.data(),
      .servers = servers,
      .lists = count,
      .places = out,
      .order = out + total,
      .starts = out + int64_t{2} * total,
      .scratch = options.scratch.data(),
      .distinct = found.span<int64_t>().data(),
      .distinct_ends = ends.data()};
  absl::Status status = total > 0
                            ? gpu::Check(gpu::LaunchNumbering(job, options.stream), "number ids")
                            : gpu::ZeroAsync(device, job.starts, sizeof(int64_t), options.stream);
  // Even after a failure, some kernels may write to `found`.
  status.Update(gpu::Synchronize(device, options.stream));
  RETURN_IF_ERROR(status);
  std::vector<LoDTensor> distinct;
  distinct.reserve(count);
  for (int i = 0; i < count; ++i)
    distinct.push_back(SliceRows(found, i > 0 ? ends[i - 1] : 0, ends[i]));
  return distinct;
}

#else

absl::StatusOr<size_t> GpuNumberingBytes(int device, int64_t, int64_t) {
  return gpu::DeviceGuard(device).status();
}

NumberedLists NumberOnGpu(const IdListsToNumber& lists, const GpuNumberingOptions&) {
  return gpu::DeviceGuard(lists.ids.place().device).status();
}

#endif  // SLUICE_WITH_CUDA

}  // namespace sluice
