#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "core/memory/memory_budget.h"
#include "core/thread/fair_shared_mutex.h"
#include "params/dense_shadow.h"
#include "params/optimizers.h"
#include "params/parameter.h"

namespace sluice {

// A range of rows of a float32 parameter. Sparse rows and lookup ids count from the start of the
// whole parameter.
class DenseBlock final : public Parameter {
 public:
  // Takes over `initial`, a float32 host tensor that holds the rows from `first_row` on, and never
  // writes to it while another reference exists. Its bytes are the caller's to charge to `budget`.
  // `height` is that of the whole parameter.
  static absl::StatusOr<std::unique_ptr<DenseBlock>> Create(LoDTensor initial, int64_t first_row,
                                                            int64_t height, Optimizer optimizer,
                                                            MemoryBudget budget);

  // Starts from what params::JoinPieces gives.
  static absl::StatusOr<std::unique_ptr<DenseBlock>> Restore(std::span<const DenseSnapshot> pieces,
                                                             int64_t begin, int64_t end,
                                                             MemoryBudget budget);

  // Takes over the tensors of `part`, whose bytes are the caller's to charge to `budget`. If it has
  // no state, that starts afresh.
  static absl::StatusOr<std::unique_ptr<DenseBlock>> Adopt(DenseSnapshot part, MemoryBudget budget);

  // The current version, which never changes afterwards: while a reader holds it, the next step
  // writes to a new buffer. A half type is converted once a version for all readers. Unless `steps`
  // is null, it is set to the number of steps that this version has taken.
  absl::StatusOr<LoDTensor> Read(DType as, uint64_t* steps = nullptr);

  // Takes over `value`, as Create does, in place of the weights. Keeps the optimizer's state.
  absl::Status Assign(LoDTensor value);
  // Fails unless `value` fits the weights, or with an `array` from 1 on, that one of the state.
  absl::Status CheckValue(const LoDTensor& value, uint32_t array = 0) const;
  // As Assign, and requires that CheckValue passed. It counts as a step, so that readers see a new
  // version, though not as one of the optimizer's.
  void SetValue(LoDTensor value, uint32_t array = 0);

  // A block that shares this one's values, and has the first state of another optimizer, which
  // counts as having taken `steps`.
  absl::StatusOr<std::unique_ptr<DenseBlock>> CopyWithFreshState(const Optimizer& optimizer,
                                                                 uint64_t steps = 0) const;

  // Copies nothing. As with Read, the next step moves to new buffers.
  DenseSnapshot Snapshot() const;

  // Prepares a step whose results `shadow` has. Requires that it Matches, and that nothing else
  // changes the block meanwhile.
  std::unique_ptr<PreparedChange> PrepareToAdopt(const DenseShadow& shadow);

  absl::Status CheckOn(const Variable& gradient, ElementCheck elements) const override;
  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUpdate(UpdateKind kind,
                                                                std::span<const Gradient> gradients,
                                                                ThreadPool& pool) override;
  UpdateCost CostOfUpdate(const Variable& gradient) const override;
  absl::StatusOr<RowPromise> PromiseRows(const Variable& gradient, bool grow,
                                         ThreadPool& pool) override;
  absl::StatusOr<std::unique_ptr<PreparedChange>> PrepareUse(std::span<const RowUse> uses,
                                                             ThreadPool& pool) override;
  absl::StatusOr<RowPointers> PointAtRows(std::span<const int64_t> ids, ThreadPool& pool,
                                          std::vector<int64_t>* absent, uint64_t& steps) override;
  void SetLearningRate(double lr) override;
  Optimizer optimizer() const override;
  int64_t optimizer_steps() const override;
  void SetOptimizer(const Optimizer& optimizer) override;
  uint64_t BytesTouchedByUpdate(const Variable& gradient) const override;
  uint64_t steps() const override { return steps_; }
  int64_t rows() const override;
  uint64_t bytes() const override;

 private:
  class Adoption;
  class Update;

  DenseBlock(const DenseSnapshot& start, MemoryBudget budget);

  absl::StatusOr<LoDTensor> GatherRows(std::span<const int64_t> ids, ThreadPool& pool,
                                       std::vector<int64_t>* absent, uint64_t& steps) override;
  absl::Status CheckRows(std::span<const int64_t> ids) const;
  // Sums dense and sparse gradients for `count` of the block's rows, from its row `first` on.
  void SumDensely(std::span<const Gradient> gradients, int64_t first, int64_t count, float* sum,
                  ThreadPool& pool) const;

  const Dims dims_;
  const int64_t first_row_;
  const int64_t height_;
  const int64_t width_;
  const params::StateLayout layout_;
  const MemoryBudget budget_;

  // Guards the members below it. An update holds it exclusively from prepare to commit.
  mutable FairSharedMutex mutex_;
  Optimizer optimizer_;
  uint64_t optimizer_start_;
  // May be read without the lock.
  std::atomic<uint64_t> steps_;
  // The value, then the optimizer's state.
  std::vector<LoDTensor> tensors_;
  // The current value in the half types that readers have asked for.
  std::vector<LoDTensor> halves_;
};

}  // namespace sluice
