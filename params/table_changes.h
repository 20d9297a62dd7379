#pragma once

#include <memory>
#include <span>

#include "params/parameter.h"
#include "params/sum.h"
#include "params/table_state.h"

// The ways in which a table's rows change. Each function locks the shards that it needs, and its
// result holds them as PreparedChange describes.
namespace sluice::params {

// What a list of rows does to those of the table.
enum class RowWrite {
  // These two are steps, as UpdateKind describes them.
  kOptimizerStep,
  kAddDeltas,
  // The values are replaced. Otherwise it acts as a gradient does.
  kAssignValues,
  // The rows are created whatever their sightings, and their optimizer state starts afresh.
  kReplaceRows,
  // The rows are created likewise, and only one of their arrays is replaced.
  kReplaceArray,
};

absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareWrite(TableState& table, RowWrite write,
                                                             MergedRows rows, ThreadPool& pool,
                                                             uint32_t array = 0);

// As Parameter::PrepareUse.
absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUse(TableState& table,
                                                           std::span<const RowUse> uses,
                                                           ThreadPool& pool);

// `ids` may repeat or be unknown, and must outlive the change.
absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareRemoval(TableState& table,
                                                               std::span<const int64_t> ids);

// Keeps room for a row of each of `ids`, which are int64, as Parameter::PromiseRows describes.
absl::StatusOr<RowPromise> PromiseRows(TableState& table, Buffer ids, bool grow, ThreadPool& pool);

}  // namespace sluice::params
