#pragma once

#include <memory>
#include <vector>

#include "core/memory/memory_budget.h"
#include "params/parameter.h"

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
};

// A range of rows of a float32 parameter. Sparse rows and lookup ids count from the start of the
// whole parameter.
class DenseBlock : public Parameter {
 public:
  // Takes over `initial`, a float32 host tensor that holds the rows from `first_row` on, and never
  // writes to it while another reference exists. Its bytes are the caller's to charge to `budget`.
  // `height` is that of the whole parameter.
  static absl::StatusOr<std::unique_ptr<DenseBlock>> Create(LoDTensor initial, int64_t first_row,
                                                            int64_t height, Optimizer optimizer,
                                                            MemoryBudget budget);

  // Copies rows [begin, end) out of `pieces`: snapshots of one step, split in any way.
  static absl::StatusOr<std::unique_ptr<DenseBlock>> Restore(std::span<const DenseSnapshot> pieces,
                                                             int64_t begin, int64_t end,
                                                             MemoryBudget budget);

  // The current version, which never changes afterwards: while a reader holds it, the next step
  // writes to a new buffer. A half type is converted once a version for all readers.
  virtual absl::StatusOr<LoDTensor> Read(DType as) = 0;

  // Takes over `value`, as Create does, in place of the weights. Keeps the optimizer's state.
  virtual absl::Status Assign(LoDTensor value) = 0;

  // Copies nothing. As with Read, the next step moves to new buffers.
  virtual DenseSnapshot Snapshot() const = 0;
};

}  // namespace sluice
