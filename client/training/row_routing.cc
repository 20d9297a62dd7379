#include "client/training/row_routing.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/hash.h"
#include "core/status.h"
#include "core/tensor/merge_rows.h"
#include "core/tensor/shape.h"
#include "params/sum.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

constexpr size_t kMaxIdsPerList = size_t{1} << 30;

std::vector<uint8_t> ServersOfIds(const internal::ClientState& client, const v1::Placement& layout,
                                  std::span<const int64_t> ids) {
  std::vector<uint8_t> owners(ids.size());
  if (layout.table()) {
    for (size_t i = 0; i < ids.size(); ++i) owners[i] = client.map.ServerOfId(ids[i]);
    return owners;
  }
  const int64_t height = RowCount(DimsOf(layout.shape()));
  std::vector<int64_t> ends(layout.parts());
  std::vector<uint8_t> servers(layout.parts());
  for (size_t part = 0; part < ends.size(); ++part) {
    ends[part] = FirstRowOfPart(height, layout.parts(), part + 1);
    servers[part] = client.map.ServerOfPart(layout.shape().name(), part);
  }
  for (size_t i = 0; i < ids.size(); ++i) {
    owners[i] = servers[std::upper_bound(ends.begin(), ends.end(), ids[i]) - ends.begin()];
  }
  return owners;
}

absl::Status CheckRoutedIds(const v1::Placement& layout, std::span<const int64_t> ids) {
  if (ids.size() > kMaxIdsPerList) {
    return ResourceExhausted(ids.size(), " ids are more than the limit of ", kMaxIdsPerList);
  }
  if (layout.table()) return params::CheckHeight(ids, layout.shape().height());
  const int64_t height = RowCount(DimsOf(layout.shape()));
  if (height == 0 && !ids.empty()) return OutOfRange("row ", ids[0], " is outside height 0");
  return params::CheckHeight(ids, height);
}

}  // namespace

absl::StatusOr<RoutedIds> RouteIds(internal::ClientState& client, const v1::Placement& layout,
                                   const Buffer& ids) {
  const std::span<const int64_t> list(reinterpret_cast<const int64_t*>(ids.data()),
                                      ids.size() / sizeof(int64_t));
  RETURN_IF_ERROR(CheckRoutedIds(layout, list));
  ASSIGN_OR_RETURN(
      const DistinctIds found,
      FindDistinctIds({&list, 1}, MemoryBudget(), client.PoolFor(list.size() * kBytesPerRoutedId)));
  const std::span<int64_t> distinct = found.ids;
  RoutedIds routed{found.IdsAsTensor(), {0, std::ssize(distinct)}, {}, found.memory};
  if (found.has_repeats()) routed.positions = found.positions;
  if (client.servers() == 1) return routed;
  const std::vector<uint8_t> owners = ServersOfIds(client, layout, distinct);
  routed.starts.assign(client.servers() + 1, 0);
  for (const uint8_t owner : owners) ++routed.starts[owner + 1];
  std::partial_sum(routed.starts.begin(), routed.starts.end(), routed.starts.begin());
  if (std::ranges::is_sorted(owners)) return routed;
  std::vector<int64_t> next = routed.starts;
  ASSIGN_OR_RETURN(routed.ids, LoDTensor::Allocate(DType::kInt64, {std::ssize(distinct)}));
  const std::span<int64_t> grouped = routed.ids.span<int64_t>();
  // Each distinct id gives way to its position among the grouped ones.
  for (size_t i = 0; i < distinct.size(); ++i) {
    const int64_t position = next[owners[i]]++;
    grouped[position] = std::exchange(distinct[i], position);
  }
  for (uint32_t& position : found.positions) position = distinct[position];
  routed.positions = found.positions;
  return routed;
}

absl::StatusOr<std::vector<RoutedBags>> RouteBags(const internal::ClientState& client,
                                                  const v1::Placement& layout, const LoDTensor& ids,
                                                  const Bags& bags) {
  if (ids.place().is_cuda() || bags.offsets.place().is_cuda() || bags.weights.place().is_cuda()) {
    return InvalidArgument("bags must be in host memory");
  }
  const auto list = ids.span<const int64_t>();
  RETURN_IF_ERROR(bags.Check(ids.numel()));
  RETURN_IF_ERROR(CheckRoutedIds(layout, list));
  if (client.servers() == 1) return std::vector<RoutedBags>{{ids, bags}};
  struct Lists {
    std::vector<int64_t> ids;
    std::vector<int64_t> offsets = {0};
    std::vector<float> weights;
  };
  std::vector<Lists> by_server(client.servers());
  const std::vector<uint8_t> owners = ServersOfIds(client, layout, list);
  const auto weights = bags.weights.span<const float>();
  size_t i = 0;
  for (const int64_t end : bags.offsets.span<const int64_t>().subspan(1)) {
    for (; i < end; ++i) {
      by_server[owners[i]].ids.push_back(list[i]);
      if (!weights.empty()) by_server[owners[i]].weights.push_back(weights[i]);
    }
    for (Lists& lists : by_server) lists.offsets.push_back(std::ssize(lists.ids));
  }
  std::vector<RoutedBags> routed;
  routed.reserve(by_server.size());
  for (Lists& lists : by_server) {
    routed.push_back({LoDTensor::FromVector(std::move(lists.ids)),
                      {LoDTensor::FromVector(std::move(lists.offsets)),
                       LoDTensor::FromVector(std::move(lists.weights))}});
  }
  return routed;
}

absl::StatusOr<LoDTensor> SumRoutedRows(const LoDTensor& rows, const RoutedIds& routed,
                                        ThreadPool* pool) {
  Dims dims = rows.dims();
  dims[0] = routed.ids.numel();
  const Gradient gradient{rows};
  return params::SumRows({&gradient, 1}, routed.positions, std::move(dims), MemoryBudget(), pool);
}

void ExpandRows(const LoDTensor& from, std::span<const uint32_t> positions, const Buffer& to,
                ThreadPool* pool) {
  const int64_t width = RowWidth(from.dims());
  if (width == 0) return;
  const float* rows = from.span<float>().data();
  params::ForRowBatches(pool, std::ssize(positions), width, [&](int64_t begin, int64_t end) {
    std::array<const float*, params::kRowBatch> batch;
    for (int64_t i = begin; i < end; ++i) batch[i - begin] = rows + positions[i] * width;
    params::GatherRows(std::span(batch).first(end - begin), width,
                       reinterpret_cast<float*>(to.data()) + begin * width);
  });
}

}  // namespace sluice
