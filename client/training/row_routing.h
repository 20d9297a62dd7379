#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "client/call/client_state.h"
#include "params/bags.h"

namespace sluice {

// The work of routing an id, as the bytes that could be copied meanwhile.
inline constexpr uint64_t kBytesPerRoutedId = 64;

// A list of row ids with repeats removed, grouped by the server that holds them.
struct RoutedIds {
  // Each id once. Server s has [starts[s], starts[s + 1]).
  LoDTensor ids;
  std::vector<int64_t> starts;
  // For each of the original ids, its position in `ids`. Empty if that is its own position.
  std::span<const uint32_t> positions;
  // Holds `positions`.
  Buffer memory;
};

// One server's ids of every bag.
struct RoutedBags {
  LoDTensor ids;
  Bags bags;
};

// Both fail for an id outside the parameter's height. `ids` is int64 on the host.
absl::StatusOr<RoutedIds> RouteIds(internal::ClientState& client, const v1::Placement& layout,
                                   const Buffer& ids);
// The result has an element for each server.
absl::StatusOr<std::vector<RoutedBags>> RouteBags(const internal::ClientState& client,
                                                  const v1::Placement& layout, const LoDTensor& ids,
                                                  const Bags& bags);

// Row i of `rows`, which are on the host, is added to row positions[i] of the float32 result, in
// order.
absl::StatusOr<LoDTensor> SumRoutedRows(const LoDTensor& rows, const RoutedIds& routed,
                                        ThreadPool* pool);

// Row i of `to` becomes row positions[i] of `from`. Both are float32 on the host.
void ExpandRows(const LoDTensor& from, std::span<const uint32_t> positions, const Buffer& to,
                ThreadPool* pool);

}  // namespace sluice
