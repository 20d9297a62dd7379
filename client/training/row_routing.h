#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "client/call/client_state.h"

namespace sluice {

// A list of row ids with repeats removed, grouped by the server that holds them.
struct RoutedIds {
  // Each id once. Server s has [starts[s], starts[s + 1]), in the order first seen.
  LoDTensor ids;
  std::vector<int64_t> starts;
  // For each of the original ids, its position in `ids`. Empty if that is its own position.
  std::vector<uint32_t> positions;
};

// Fails for an id outside the parameter's height. `ids` is int64 on the host.
absl::StatusOr<RoutedIds> RouteIds(const internal::ClientState& client, const v1::Placement& layout,
                                   const Buffer& ids);

// Row i of `rows`, float32 on the host, is added to row positions[i] of the result, in order.
absl::StatusOr<LoDTensor> SumRoutedRows(const LoDTensor& rows, const RoutedIds& routed);

// Row i of `to` becomes row positions[i] of `from`. Both are on the host.
void ExpandRows(const Buffer& from, const std::vector<uint32_t>& positions, const Buffer& to);

}  // namespace sluice
