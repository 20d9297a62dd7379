#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "sluice/optimizer.h"

// What follows from a table's options alone.
namespace sluice {

// Refuses options that no table can follow, naming the option.
absl::Status CheckTableOptions(const TableOptions& options);

// Writes the `options.width` floats that a new row starts with. Jobs that resume from a checkpoint
// rely on them, so they never change.
void InitialRow(const TableOptions& options, int64_t id, float* out);

namespace params {

// Floats in a row with its optimizer state.
int64_t StrideOf(const TableOptions& options);

// Whether the table must know when each id was last used.
inline bool TracksUse(const TableOptions& options) {
  return options.evict_after_idle_steps > 0 || options.admit_after > 1 ||
         options.when_full == TableOptions::WhenFull::kEvict;
}

// How many rows, and how many ids that wait for admission, `options.max_bytes` gives each shard.
// INT64_MAX is no limit.
int64_t RowsPerShard(const TableOptions& options);
int64_t CandidatesPerShard(const TableOptions& options);

}  // namespace params
}  // namespace sluice
