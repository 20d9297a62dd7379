#include "params/dense.h"

#include <algorithm>
#include <cstring>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "core/thread/mutex.h"
#include "params/sum.h"

namespace sluice {
namespace params {
namespace {

constexpr int64_t kElementGrain = 1 << 17;

bool IsDense(const Gradient& gradient) { return std::holds_alternative<LoDTensor>(gradient.value); }

// The value, then the optimizer's state.
using Tensors = std::vector<LoDTensor>;

Tensors TensorsOf(const DenseSnapshot& snapshot) {
  Tensors tensors = {snapshot.value};
  tensors.insert(tensors.end(), snapshot.state.begin(), snapshot.state.end());
  return tensors;
}

Arrays ArraysOf(const Tensors& tensors) {
  Arrays arrays{tensors[0].span<float>().data(), {}};
  for (size_t i = 1; i < tensors.size(); ++i) arrays.state[i - 1] = tensors[i].span<float>().data();
  return arrays;
}

class Dense final : public DenseBlock {
 public:
  Dense(const DenseSnapshot& start, MemoryBudget budget)
      : dims_(start.value.dims()),
        first_row_(start.first_row),
        height_(start.height),
        width_(RowWidth(dims_)),
        layout_(LayoutFor(start.optimizer, width_)),
        budget_(std::move(budget)),
        optimizer_(start.optimizer),
        steps_(start.steps),
        tensors_(TensorsOf(start)) {}

  absl::Status CheckOn(const Variable& gradient, ThreadPool* pool) const override {
    if (const auto* sparse = std::get_if<SelectedRows>(&gradient)) {
      RETURN_IF_ERROR(CheckRows(sparse->rows()));
      return CheckSparse(*sparse, width_);
    }
    const auto* dense = std::get_if<LoDTensor>(&gradient);
    if (dense == nullptr) return InvalidArgument("an NCCL id is not a gradient");
    if (dense->dims() != dims_) {
      return InvalidArgument("the gradient has dims ", FormatDims(dense->dims()),
                             " but the parameter has ", FormatDims(dims_));
    }
    return CheckElements(*dense, pool);
  }

  absl::Status Apply(std::span<const Gradient> gradients, ThreadPool& pool) override {
    MutexLock lock(mutex_);
    return Step(RuleFor(optimizer_, steps_ + 1), tensors_.size(), gradients, pool);
  }

  absl::Status Add(std::span<const Gradient> deltas, ThreadPool& pool) override {
    MutexLock lock(mutex_);
    return Step(kAddRule, 1, deltas, pool);
  }

  absl::StatusOr<LoDTensor> Lookup(std::span<const int64_t> ids, bool, ThreadPool& pool) override {
    RETURN_IF_ERROR(CheckRows(ids));
    ASSIGN_OR_RETURN(LoDTensor out,
                     AllocateIn(budget_, DType::kFloat32, {std::ssize(ids), width_}));
    // Holding the version instead of the lock would make a step copy the whole parameter.
    MutexLock lock(mutex_);
    const float* value = tensors_[0].span<float>().data();
    ForRowBatches(pool, std::ssize(ids), width_, [&](int64_t begin, int64_t end) {
      std::array<const float*, kRowBatch> batch;
      for (int64_t i = begin; i < end; ++i)
        batch[i - begin] = value + (ids[i] - first_row_) * width_;
      GatherRows(std::span(batch).first(end - begin), width_,
                 out.span<float>().data() + begin * width_);
    });
    return out;
  }

  absl::StatusOr<LoDTensor> Read(DType as) override {
    MutexLock lock(mutex_);
    const LoDTensor& value = tensors_[0];
    if (as == DType::kFloat32) return value;
    if (!IsTrainingFloat(as)) return InvalidArgument("cannot read a parameter as ", NameOf(as));
    for (const LoDTensor& half : halves_) {
      if (half.dtype() == as) return half;
    }
    ASSIGN_OR_RETURN(LoDTensor half, AllocateIn(budget_, as, dims_));
    ConvertElements(value.buffer().data(), DType::kFloat32, value.numel(), half.buffer().data(),
                    as);
    return halves_.emplace_back(std::move(half));
  }

  absl::Status Assign(LoDTensor value) override {
    if (value.dtype() != DType::kFloat32 || value.dims() != dims_ || value.place().is_cuda()) {
      return InvalidArgument("the new value must be ", FormatShape(DType::kFloat32, dims_),
                             " in host memory");
    }
    MutexLock lock(mutex_);
    tensors_[0] = std::move(value);
    halves_.clear();
    return absl::OkStatus();
  }

  DenseSnapshot Snapshot() const override {
    MutexLock lock(mutex_);
    return {optimizer_, steps_,      first_row_,
            height_,    tensors_[0], Tensors(tensors_.begin() + 1, tensors_.end())};
  }

  void SetLearningRate(double lr) override {
    MutexLock lock(mutex_);
    SetRate(optimizer_, lr);
  }

  uint64_t steps() const override {
    MutexLock lock(mutex_);
    return steps_;
  }

  int64_t rows() const override { return RowCount(dims_); }

  uint64_t bytes() const override {
    return rows() * (width_ + layout_.arrays * layout_.width) * sizeof(float);
  }

 private:
  absl::Status CheckRows(std::span<const int64_t> ids) const {
    const int64_t end = first_row_ + rows();
    for (const int64_t id : ids) {
      if (id >= first_row_ && id < end) continue;
      if (id < 0 || id >= height_) return OutOfRange("row ", id, " is outside height ", height_);
      return OutOfRange("row ", id, " is outside this server's rows [", first_row_, ", ", end, ")");
    }
    return absl::OkStatus();
  }

  // `changed` is how many of the tensors the rule writes.
  absl::Status Step(const Rule& rule, size_t changed, std::span<const Gradient> gradients,
                    ThreadPool& pool) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (rule.halted()) gradients = {};
    const auto dense = std::count_if(gradients.begin(), gradients.end(), IsDense);
    if (dense == 0) {
      ASSIGN_OR_RETURN(const MergedRows merged, MergeRows(gradients, width_, budget_, pool));
      RETURN_IF_ERROR(StepByRow(rule, changed, merged, /*all_rows=*/false, pool));
    } else if (rule.formula == Formula::kRowAdagrad) {
      ASSIGN_OR_RETURN(const LoDTensor sum, SumDensely(gradients, pool));
      RETURN_IF_ERROR(StepByRow(rule, changed, {.values = sum}, /*all_rows=*/true, pool));
    } else if (dense < std::ssize(gradients)) {
      ASSIGN_OR_RETURN(const LoDTensor sum, SumDensely(gradients, pool));
      RETURN_IF_ERROR(StepAll(rule, changed, std::array{Gradient{sum}}, pool));
    } else {
      RETURN_IF_ERROR(StepAll(rule, changed, gradients, pool));
    }
    ++steps_;
    return absl::OkStatus();
  }

  // The tensors to write to: new ones for those that someone else holds.
  absl::StatusOr<Tensors> Writable(size_t changed) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    halves_.clear();
    Tensors next;
    for (const LoDTensor& tensor : tensors_) {
      if (next.size() >= changed || tensor.buffer().unique()) {
        next.push_back(tensor);
      } else {
        ASSIGN_OR_RETURN(LoDTensor fresh, AllocateIn(budget_, DType::kFloat32, tensor.dims()));
        next.push_back(std::move(fresh));
      }
    }
    return next;
  }

  absl::Status StepAll(const Rule& rule, size_t changed, std::span<const Gradient> gradients,
                       ThreadPool& pool) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    std::vector<Term> terms;
    terms.reserve(gradients.size());
    for (const Gradient& gradient : gradients) terms.push_back(TermOf(gradient));
    ASSIGN_OR_RETURN(Tensors next, Writable(changed));
    const Arrays from = ArraysOf(tensors_);
    const Arrays to = ArraysOf(next);
    pool.ParallelFor(next[0].numel(), kElementGrain, [&](int64_t begin, int64_t end) {
      StepElements(rule, terms, begin, end, from, to);
    });
    tensors_ = std::move(next);
    return absl::OkStatus();
  }

  // With `all_rows`, `merged` has every row in order, and no ids.
  absl::Status StepByRow(const Rule& rule, size_t changed, const MergedRows& merged, bool all_rows,
                         ThreadPool& pool) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto ids = merged.ids.span<const int64_t>();
    const int64_t count = all_rows ? rows() : std::ssize(ids);
    if (count == 0 || width_ == 0) return absl::OkStatus();
    ASSIGN_OR_RETURN(Tensors next, Writable(changed));
    for (size_t i = 0; i < changed; ++i) {
      const Buffer& old = tensors_[i].buffer();
      std::byte* copy = next[i].buffer().data();
      if (copy != old.data()) std::memcpy(copy, old.data(), old.size());
    }
    tensors_ = std::move(next);
    const Arrays first = ArraysOf(tensors_);
    ForRowBatches(pool, count, width_, [&](int64_t begin, int64_t end) {
      std::array<Arrays, kRowBatch> batch;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = all_rows ? i : ids[i] - first_row_;
        batch[i - begin] = {first.value + row * width_, {}};
        for (size_t s = 0; s + 1 < changed; ++s) {
          batch[i - begin].state[s] = first.state[s] + row * layout_.width;
        }
      }
      StepRows(rule, std::span(batch).first(end - begin), width_,
               merged.values.span<float>().data() + begin * width_, merged.weight);
    });
    return absl::OkStatus();
  }

  absl::StatusOr<LoDTensor> SumDensely(std::span<const Gradient> gradients,
                                       ThreadPool& pool) const {
    ASSIGN_OR_RETURN(LoDTensor sum, AllocateIn(budget_, DType::kFloat32, dims_));
    const int64_t grain = std::max(RowGrain(width_), rows() / (pool.size() + 1) + 1);
    pool.ParallelFor(rows(), grain, [&](int64_t begin, int64_t end) {
      float* part = sum.span<float>().data() + begin * width_;
      std::fill_n(part, (end - begin) * width_, kEmptySum);
      for (const Gradient& gradient : gradients) {
        if (IsDense(gradient)) {
          AddElements(TermOf(gradient), begin * width_, (end - begin) * width_, part);
        } else {
          AddRows(TermOf(gradient), std::get<SelectedRows>(gradient.value).rows(), width_,
                  first_row_ + begin, first_row_ + end, part);
        }
      }
    });
    return sum;
  }

  const Dims dims_;
  const int64_t first_row_;
  const int64_t height_;
  const int64_t width_;
  const StateLayout layout_;
  const MemoryBudget budget_;

  mutable Mutex mutex_;
  Optimizer optimizer_ ABSL_GUARDED_BY(mutex_);
  uint64_t steps_ ABSL_GUARDED_BY(mutex_);
  Tensors tensors_ ABSL_GUARDED_BY(mutex_);
  // The current value in the half types that readers have asked for.
  Tensors halves_ ABSL_GUARDED_BY(mutex_);
};

absl::Status CheckPart(const LoDTensor& value, int64_t first_row, int64_t height) {
  if (value.dtype() != DType::kFloat32) {
    return InvalidArgument("a parameter must be float32, not ", NameOf(value.dtype()));
  }
  if (value.place().is_cuda()) return InvalidArgument("a parameter must be in host memory");
  const int64_t rows = RowCount(value.dims());
  if (first_row < 0 || height < first_row || rows > height - first_row) {
    return InvalidArgument(rows, " rows from row ", first_row, " on are outside height ", height);
  }
  return absl::OkStatus();
}

absl::Status CheckPiece(const DenseSnapshot& piece, const DenseSnapshot& first) {
  RETURN_IF_ERROR(CheckPart(piece.value, piece.first_row, piece.height));
  const Dims& dims = piece.value.dims();
  if (piece.steps != first.steps || piece.optimizer != first.optimizer ||
      piece.height != first.height || RowWidth(dims) != RowWidth(first.value.dims())) {
    return InvalidArgument("the pieces from rows ", first.first_row, " and ", piece.first_row,
                           " differ in step, optimizer or shape");
  }
  const StateLayout layout = LayoutFor(piece.optimizer, RowWidth(dims));
  const auto fits = [&](const LoDTensor& state) {
    return state.dtype() == DType::kFloat32 && state.numel() == RowCount(dims) * layout.width;
  };
  if (piece.state.size() != layout.arrays ||
      !std::all_of(piece.state.begin(), piece.state.end(), fits)) {
    return InvalidArgument("the state does not fit ", Describe(piece.optimizer));
  }
  return absl::OkStatus();
}

absl::Status AllocateState(DenseSnapshot& part, const MemoryBudget& budget) {
  RETURN_IF_ERROR(CheckOptimizer(part.optimizer));
  const StateLayout layout = LayoutFor(part.optimizer, RowWidth(part.value.dims()));
  for (int i = 0; i < layout.arrays; ++i) {
    ASSIGN_OR_RETURN(
        const LoDTensor state,
        AllocateIn(budget, DType::kFloat32, {RowCount(part.value.dims()), layout.width}));
    std::fill_n(state.span<float>().data(), state.numel(), layout.initial);
    part.state.push_back(state);
  }
  return absl::OkStatus();
}

int64_t EndRow(const DenseSnapshot& part) { return part.first_row + RowCount(part.value.dims()); }

// Copies from `row` to the end of the shorter part, and returns that end.
int64_t CopyRows(const DenseSnapshot& from, const DenseSnapshot& to, int64_t row) {
  const int64_t end = std::min(EndRow(from), EndRow(to));
  const Tensors sources = TensorsOf(from);
  const Tensors targets = TensorsOf(to);
  for (size_t i = 0; i < targets.size(); ++i) {
    const int64_t width = RowWidth(targets[i].dims());
    std::copy_n(sources[i].span<float>().data() + (row - from.first_row) * width,
                (end - row) * width,
                targets[i].span<float>().data() + (row - to.first_row) * width);
  }
  return end;
}

}  // namespace
}  // namespace params

absl::StatusOr<std::unique_ptr<DenseBlock>> DenseBlock::Create(LoDTensor initial, int64_t first_row,
                                                               int64_t height, Optimizer optimizer,
                                                               MemoryBudget budget) {
  RETURN_IF_ERROR(params::CheckPart(initial, first_row, height));
  if (!AllFinite(initial)) return InvalidArgument("the initial value holds NaN or infinity");
  RETURN_IF_ERROR(initial.SetLoD({}));
  DenseSnapshot start{optimizer, 0, first_row, height, std::move(initial)};
  RETURN_IF_ERROR(params::AllocateState(start, budget));
  return std::make_unique<params::Dense>(start, std::move(budget));
}

absl::StatusOr<std::unique_ptr<DenseBlock>> DenseBlock::Restore(
    std::span<const DenseSnapshot> pieces, int64_t begin, int64_t end, MemoryBudget budget) {
  if (pieces.empty()) return InvalidArgument("there are no pieces to restore from");
  const DenseSnapshot& first = pieces[0];
  for (const DenseSnapshot& piece : pieces) RETURN_IF_ERROR(params::CheckPiece(piece, first));
  Dims dims = first.value.dims();
  if (!dims.empty()) dims[0] = end - begin;
  DenseSnapshot start{first.optimizer, first.steps, begin, first.height};
  ASSIGN_OR_RETURN(start.value, params::AllocateIn(budget, DType::kFloat32, dims));
  RETURN_IF_ERROR(params::CheckPart(start.value, begin, start.height));
  RETURN_IF_ERROR(params::AllocateState(start, budget));
  for (int64_t row = begin; row < params::EndRow(start);) {
    const auto piece = std::find_if(pieces.begin(), pieces.end(), [row](const DenseSnapshot& part) {
      return part.first_row <= row && row < params::EndRow(part);
    });
    if (piece == pieces.end()) return InvalidArgument("no piece holds row ", row);
    row = params::CopyRows(*piece, start, row);
  }
  return std::make_unique<params::Dense>(start, std::move(budget));
}

}  // namespace sluice
