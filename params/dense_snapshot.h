#pragma once

#include <span>
#include <vector>

#include "core/memory/memory_budget.h"
#include "params/kernels.h"
#include "sluice/optimizer.h"
#include "sluice/tensor.h"

namespace sluice {

// Rows [first_row, first_row + RowCount(value)) of a parameter at one step. The tensors never
// change, and copies share them.
struct DenseSnapshot {
  // With the current learning rate.
  Optimizer optimizer;
  uint64_t steps = 0;
  int64_t first_row = 0;
  int64_t height = 0;
  LoDTensor value;
  // float32 [rows, n] each: momentum's velocity; Adagrad's accumulator; Adam's two moments; FTRL's
  // squared and linear accumulators.
  std::vector<LoDTensor> state;
  // How many of the steps the state has had no part in.
  uint64_t optimizer_start = 0;
};

namespace params {

// The value, then the optimizer's state.
using Tensors = std::vector<LoDTensor>;
Tensors TensorsOf(const DenseSnapshot& snapshot);
Arrays ArraysOf(const Tensors& tensors);

// Fails unless `value` can be the rows from `first_row` on of a parameter with that height.
absl::Status CheckPart(const LoDTensor& value, int64_t first_row, int64_t height);
// Fails unless `piece` is sound, and of the same parameter and step as `first`.
absl::Status CheckPiece(const DenseSnapshot& piece, const DenseSnapshot& first);

// Gives `part`, which has no state, its optimizer's first.
absl::Status AllocateState(DenseSnapshot& part, const MemoryBudget& budget);
// Copies rows [begin, end) out of `pieces`: snapshots of one step, split in any way.
absl::StatusOr<DenseSnapshot> JoinPieces(std::span<const DenseSnapshot> pieces, int64_t begin,
                                         int64_t end, const MemoryBudget& budget);

}  // namespace params
}  // namespace sluice
