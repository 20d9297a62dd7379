#pragma once

#include <span>

#include "core/memory/memory_budget.h"
#include "params/parameter.h"

// A reader that has rows already names them by their digests, and gets only those that differ now.
// So a server keeps nothing for it, and no kind of change can go unnoticed. A digest is a 64-bit
// hash of a row's float32 bytes.
namespace sluice::params {

// Returns int64 [rows].
absl::StatusOr<LoDTensor> DigestRows(const RowPointers& rows, const MemoryBudget& budget,
                                     ThreadPool& pool);

struct ChangedRows {
  LoDTensor rows;
  // int64, ascending: where each was among the rows given.
  LoDTensor places;
  LoDTensor digests;
};

// Those of `rows` that have another digest than `known`, which has one for each.
absl::StatusOr<ChangedRows> FindChangedRows(const RowPointers& rows, std::span<const int64_t> known,
                                            const MemoryBudget& budget, ThreadPool& pool);

}  // namespace sluice::params
