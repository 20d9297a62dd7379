#include "client/training/row_routing.h"

#include <algorithm>
#include <cstring>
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

}  // namespace

absl::StatusOr<RoutedIds> RouteIds(const internal::ClientState& client, const v1::Placement& layout,
                                   const Buffer& ids) {
  const std::span<const int64_t> list(reinterpret_cast<const int64_t*>(ids.data()),
                                      ids.size() / sizeof(int64_t));
  if (list.size() > kMaxIdsPerList) {
    return ResourceExhausted(list.size(), " ids are more than the limit of ", kMaxIdsPerList);
  }
  const int64_t height =
      layout.table() ? layout.shape().height() : RowCount(DimsOf(layout.shape()));
  for (size_t i = 0; i < list.size() && (height != 0 || !layout.table()); ++i) {
    if (list[i] < 0 || list[i] >= height) {
      return OutOfRange("row ", list[i], " is outside height ", height);
    }
  }
  ASSIGN_OR_RETURN(const DistinctIds found, FindDistinctIds({&list, 1}, MemoryBudget()));
  const std::span<int64_t> distinct = found.ids;
  const std::span<const uint32_t> positions = found.positions;
  RoutedIds routed;
  if (client.servers() == 1) {
    routed.ids = found.IdsAsTensor();
    routed.starts = {0, std::ssize(distinct)};
    if (found.has_repeats()) routed.positions.assign(positions.begin(), positions.end());
    return routed;
  }
  const std::vector<uint8_t> owners = ServersOfIds(client, layout, distinct);
  routed.starts.resize(client.servers() + 1);
  for (const uint8_t owner : owners) ++routed.starts[owner + 1];
  std::partial_sum(routed.starts.begin(), routed.starts.end(), routed.starts.begin());
  std::vector<int64_t> next = routed.starts;
  ASSIGN_OR_RETURN(routed.ids, LoDTensor::Allocate(DType::kInt64, {std::ssize(distinct)}));
  const std::span<int64_t> grouped = routed.ids.span<int64_t>();
  // Each distinct id gives way to its position among the grouped ones.
  for (size_t i = 0; i < distinct.size(); ++i) {
    const int64_t position = next[owners[i]]++;
    grouped[position] = std::exchange(distinct[i], position);
  }
  routed.positions.resize(list.size());
  for (size_t i = 0; i < list.size(); ++i) routed.positions[i] = distinct[positions[i]];
  return routed;
}

absl::StatusOr<LoDTensor> SumRoutedRows(const LoDTensor& rows, const RoutedIds& routed) {
  if (routed.positions.empty()) return rows;
  Dims dims = rows.dims();
  dims[0] = routed.ids.numel();
  const Gradient gradient{rows};
  return params::SumRows({&gradient, 1}, routed.positions, std::move(dims), MemoryBudget(),
                         nullptr);
}

void ExpandRows(const Buffer& from, const std::vector<uint32_t>& positions, const Buffer& to) {
  if (to.size() == 0) return;
  const size_t row_bytes = to.size() / positions.size();
  for (size_t i = 0; i < positions.size(); ++i) {
    std::memcpy(to.data() + i * row_bytes, from.data() + positions[i] * row_bytes, row_bytes);
  }
}

}  // namespace sluice
