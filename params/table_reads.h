#pragma once

#include <optional>
#include <span>
#include <vector>

#include "params/parameter.h"
#include "params/table_state.h"
#include "sluice/variable.h"

namespace sluice {

// Where a scan of one server's rows stands. It goes through the shards by number, and through each
// by id, so it holds whatever is added, removed or restored meanwhile.
struct ScanPosition {
  bool done() const { return shard >= kShards; }

  int shard = 0;
  // The last id of that shard that the scan has passed.
  std::optional<int64_t> after;
};

// The ways to read a table's rows, which Table describes. Each takes the locks that it needs, and
// allocates from the table's budget.
namespace params {

absl::StatusOr<LoDTensor> LookUpRows(const TableState& table, std::span<const int64_t> ids,
                                     ThreadPool& pool, std::vector<int64_t>* absent,
                                     uint64_t& steps);
absl::StatusOr<RowPointers> PointAtRows(const TableState& table, std::span<const int64_t> ids,
                                        ThreadPool& pool, std::vector<int64_t>* absent,
                                        uint64_t& steps);
absl::StatusOr<LoDTensor> FindRows(const TableState& table, std::span<const int64_t> ids);
absl::StatusOr<SelectedRows> ReadAllRows(const TableState& table, uint64_t& steps);
absl::StatusOr<SelectedRows> ScanRows(const TableState& table, ScanPosition& position,
                                      uint64_t most_bytes, uint32_t array);

}  // namespace params
}  // namespace sluice
