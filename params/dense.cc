#include "params/dense.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <optional>
#include <shared_mutex>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"
#include "params/update_cost.h"

namespace sluice {
namespace params {
namespace {

constexpr int64_t kElementGrain = 1 << 17;
// No push can foresee that another will make a sum necessary, so a sum takes only this much.
constexpr int64_t kSumBytes = 8 * kMiB;

bool IsDense(const Gradient& gradient) { return std::holds_alternative<LoDTensor>(gradient.value); }

}  // namespace
}  // namespace params

// One step of the block. Prepare sums what needs memory to sum, and allocates a new buffer for each
// tensor that a reader or a snapshot still holds. Commit runs the optimizer.
class DenseBlock::Update final : public PreparedChange {
 public:
  explicit Update(DenseBlock& block) : block_(block), lock_(block.mutex_) {}

  absl::Status Prepare(UpdateKind kind, std::span<const Gradient> gradients, ThreadPool& pool) {
    const bool adds = kind == UpdateKind::kAddDeltas;
    rule_ = adds ? params::kAddRule
                 : params::RuleFor(block_.optimizer_, block_.steps_ + 1 - block_.optimizer_start_);
    written_ = adds ? 1 : block_.tensors_.size();
    if (rule_.halted()) gradients = {};
    const auto dense = std::count_if(gradients.begin(), gradients.end(), params::IsDense);
    if (dense == 0) {
      ASSIGN_OR_RETURN(rows_,
                       params::MergeGradients(gradients, block_.width_, block_.budget_, pool));
      row_count_ = std::ssize(rows_.distinct.ids);
    } else if (rule_.formula == params::Formula::kRowAdagrad || dense < std::ssize(gradients)) {
      summed_.assign(gradients.begin(), gradients.end());
      row_count_ = block_.rows();
      const int64_t row_bytes = block_.width_ * int64_t{sizeof(float)};
      rows_at_once_ = std::min(row_count_, params::kSumBytes / std::max<int64_t>(1, row_bytes) + 1);
      ASSIGN_OR_RETURN(rows_.values, block_.budget_.Allocate(rows_at_once_ * row_bytes));
    } else {
      for (const Gradient& gradient : gradients) AddTerm(gradient);
    }
    if (block_.width_ == 0) row_count_ = 0;
    if (terms_.empty() && row_count_ == 0) return absl::OkStatus();
    return AllocateTargets();
  }

  void Commit(ThreadPool& pool) override {
    if (row_count_ > 0) CopyToTargets();
    if (summed_.empty()) StepRows(0, row_count_, pool);
    for (int64_t first = 0; !summed_.empty() && first < row_count_; first += rows_at_once_) {
      const int64_t count = std::min(rows_at_once_, row_count_ - first);
      block_.SumDensely(summed_, first, count, reinterpret_cast<float*>(rows_.values.data()), pool);
      StepRows(first, count, pool);
    }
    if (!terms_.empty()) StepAllElements(pool);
    for (size_t i = 0; i < written_; ++i) {
      if (auto& fresh = replacements_[i]) block_.tensors_[i] = *std::move(fresh);
    }
    ++block_.steps_;
    lock_.unlock();
  }

 private:
  void AddTerm(const Gradient& gradient) {
    terms_.push_back(params::TermOf(gradient));
    term_buffers_.push_back(std::get<LoDTensor>(gradient.value).buffer());
  }

  absl::Status AllocateTargets() {
    // The converted copies are only a cache, and their memory may be what this step needs.
    block_.halves_.clear();
    target_ = params::ArraysOf(block_.tensors_);
    for (size_t i = 0; i < written_; ++i) {
      const LoDTensor& tensor = block_.tensors_[i];
      if (tensor.buffer().unique()) continue;
      ASSIGN_OR_RETURN(LoDTensor fresh,
                       params::AllocateIn(block_.budget_, DType::kFloat32, tensor.dims()));
      (i == 0 ? target_.value : target_.state[i - 1]) = fresh.span<float>().data();
      replacements_[i] = std::move(fresh);
    }
    return absl::OkStatus();
  }

  void StepAllElements(ThreadPool& pool) const {
    const params::Arrays source = params::ArraysOf(block_.tensors_);
    pool.ParallelFor(block_.tensors_[0].numel(), params::kElementGrain,
                     [&](int64_t begin, int64_t end) {
                       params::StepElements(rule_, terms_, begin, end, source, target_);
                     });
  }

  void CopyToTargets() const {
    for (size_t i = 0; i < written_; ++i) {
      const Buffer& old = block_.tensors_[i].buffer();
      if (const auto& fresh = replacements_[i]) {
        std::memcpy(fresh->buffer().data(), old.data(), old.size());
      }
    }
  }

  // Steps on `count` rows of the gradient. Without ids, those are the block's rows from `first` on.
  void StepRows(int64_t first, int64_t count, ThreadPool& pool) const {
    const std::span<const int64_t> ids = rows_.distinct.ids;
    const int64_t width = block_.width_;
    params::ForRowBatches(&pool, count, width, [&](int64_t begin, int64_t end) {
      std::array<params::Arrays, params::kRowBatch> batch;
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = ids.empty() ? first + i : ids[i] - block_.first_row_;
        batch[i - begin] = {target_.value + row * width, {}};
        for (size_t s = 0; s + 1 < written_; ++s) {
          batch[i - begin].state[s] = target_.state[s] + row * block_.layout_.width;
        }
      }
      params::StepRows(rule_, std::span(batch).first(end - begin), width, rows_.row(begin, width),
                       rows_.weight);
    });
  }

  DenseBlock& block_;
  std::unique_lock<FairSharedMutex> lock_;
  params::Rule rule_;
  // How many of the block's tensors the rule writes.
  size_t written_ = 0;

  // The gradient of a step on every element, as terms that the kernel sums as it goes.
  std::vector<params::Term> terms_;
  std::vector<Buffer> term_buffers_;
  // The gradient of a step that goes row by row. With no ids, every row moves, and this
  // holds the sum of `summed_` for `rows_at_once_` of them at a time.
  params::MergedRows rows_;
  int64_t row_count_ = 0;
  std::vector<Gradient> summed_;
  int64_t rows_at_once_ = 0;

  // New buffers for the tensors that cannot be written in place.
  std::array<std::optional<LoDTensor>, 3> replacements_;
  // Where the results go.
  params::Arrays target_{};
};

class DenseBlock::Adoption final : public PreparedChange {
 public:
  Adoption(DenseBlock& block, params::Tensors tensors)
      : block_(block), tensors_(std::move(tensors)) {}

  void Commit(ThreadPool&) override {
    const std::unique_lock lock(block_.mutex_);
    block_.tensors_.swap(tensors_);
    block_.halves_.clear();
    ++block_.steps_;
  }

 private:
  DenseBlock& block_;
  params::Tensors tensors_;
};

std::unique_ptr<PreparedChange> DenseBlock::PrepareToAdopt(const DenseShadow& shadow) {
  return std::make_unique<Adoption>(*this, shadow.results());
}

DenseBlock::DenseBlock(const DenseSnapshot& start, MemoryBudget budget)
    : dims_(start.value.dims()),
      first_row_(start.first_row),
      height_(start.height),
      width_(RowWidth(dims_)),
      layout_(params::LayoutFor(start.optimizer, width_)),
      budget_(std::move(budget)),
      optimizer_(start.optimizer),
      optimizer_start_(start.optimizer_start),
      steps_(start.steps),
      tensors_(params::TensorsOf(start)) {}

absl::StatusOr<std::unique_ptr<DenseBlock>> DenseBlock::Create(LoDTensor initial, int64_t first_row,
                                                               int64_t height, Optimizer optimizer,
                                                               MemoryBudget budget) {
  RETURN_IF_ERROR(params::CheckPart(initial, first_row, height));
  if (!AllFinite(initial)) return InvalidArgument("the initial value holds NaN or infinity");
  RETURN_IF_ERROR(initial.SetLoD({}));
  return Adopt({optimizer, 0, first_row, height, std::move(initial)}, std::move(budget));
}

absl::StatusOr<std::unique_ptr<DenseBlock>> DenseBlock::Adopt(DenseSnapshot part,
                                                              MemoryBudget budget) {
  RETURN_IF_ERROR(CheckOptimizer(part.optimizer));
  if (part.state.empty()) RETURN_IF_ERROR(params::AllocateState(part, budget));
  RETURN_IF_ERROR(params::CheckPiece(part, part));
  return std::unique_ptr<DenseBlock>(new DenseBlock(part, std::move(budget)));
}

absl::StatusOr<std::unique_ptr<DenseBlock>> DenseBlock::Restore(
    std::span<const DenseSnapshot> pieces, int64_t begin, int64_t end, MemoryBudget budget) {
  ASSIGN_OR_RETURN(const DenseSnapshot start, params::JoinPieces(pieces, begin, end, budget));
  return std::unique_ptr<DenseBlock>(new DenseBlock(start, std::move(budget)));
}

absl::StatusOr<LoDTensor> DenseBlock::Read(DType as, uint64_t* steps) {
  if (as == DType::kFloat32) {
    const std::shared_lock lock(mutex_);
    if (steps != nullptr) *steps = steps_;
    return tensors_[0];
  }
  if (!params::IsTrainingFloat(as))
    return InvalidArgument("cannot read a parameter as ", NameOf(as));
  const std::unique_lock lock(mutex_);
  if (steps != nullptr) *steps = steps_;
  for (const LoDTensor& half : halves_) {
    if (half.dtype() == as) return half;
  }
  ASSIGN_OR_RETURN(LoDTensor half, params::AllocateIn(budget_, as, dims_));
  params::ConvertElements(tensors_[0].buffer().data(), DType::kFloat32, half.numel(),
                          half.buffer().data(), as);
  return halves_.emplace_back(std::move(half));
}

absl::Status DenseBlock::CheckValue(const LoDTensor& value, uint32_t array) const {
  RETURN_IF_ERROR(params::CheckArray(layout_, array));
  if (const Dims dims = {rows(), layout_.width}; array > 0) {
    if (value.dtype() == DType::kFloat32 && value.dims() == dims) return absl::OkStatus();
    return InvalidArgument("its optimizer's state must be ", FormatShape(DType::kFloat32, dims));
  }
  if (value.dtype() == DType::kFloat32 && value.dims() == dims_ && !value.place().is_cuda()) {
    return absl::OkStatus();
  }
  return InvalidArgument("the new value must be ", FormatShape(DType::kFloat32, dims_),
                         " in host memory");
}

absl::Status DenseBlock::Assign(LoDTensor value) {
  RETURN_IF_ERROR(CheckValue(value));
  const std::unique_lock lock(mutex_);
  tensors_[0] = std::move(value);
  halves_.clear();
  return absl::OkStatus();
}

int64_t DenseBlock::optimizer_steps() const {
  const std::shared_lock lock(mutex_);
  return StepsOfOptimizer(steps_, optimizer_start_);
}

void DenseBlock::SetValue(LoDTensor value, uint32_t array) {
  const std::unique_lock lock(mutex_);
  tensors_[array] = std::move(value);
  halves_.clear();
  ++optimizer_start_;
  ++steps_;
}

DenseSnapshot DenseBlock::Snapshot() const {
  const std::shared_lock lock(mutex_);
  return {optimizer_,      steps_,      first_row_,
          height_,         tensors_[0], {tensors_.begin() + 1, tensors_.end()},
          optimizer_start_};
}

absl::Status DenseBlock::CheckOn(const Variable& gradient, ElementCheck elements) const {
  if (const auto* sparse = std::get_if<SelectedRows>(&gradient)) {
    RETURN_IF_ERROR(CheckRows(sparse->rows()));
    return params::CheckSparse(*sparse, width_, elements);
  }
  const auto* dense = std::get_if<LoDTensor>(&gradient);
  if (dense == nullptr) return InvalidArgument("an NCCL id is not a gradient");
  if (dense->dims() != dims_) {
    return InvalidArgument("the gradient has dims ", FormatDims(dense->dims()),
                           " but the parameter has ", FormatDims(dims_));
  }
  return params::CheckElements(*dense, elements);
}

UpdateCost DenseBlock::CostOfUpdate(const Variable& gradient) const {
  const uint64_t value_bytes = rows() * width_ * sizeof(float);
  const std::shared_lock lock(mutex_);
  UpdateCost cost{.copy = tensors_[0].buffer().unique() ? 0 : value_bytes};
  if (const auto* sparse = std::get_if<SelectedRows>(&gradient)) {
    cost.scratch = params::ScratchBytesOfRows(sparse->rows().size(), width_);
  } else if (params::RuleFor(optimizer_, 1).formula == params::Formula::kRowAdagrad) {
    cost.scratch = std::min<uint64_t>(value_bytes, params::kSumBytes + width_ * sizeof(float));
  }
  return cost;
}

absl::StatusOr<RowPromise> DenseBlock::PromiseRows(const Variable&, bool, ThreadPool&) {
  return RowPromise();
}

absl::StatusOr<std::unique_ptr<PreparedChange>> DenseBlock::PrepareUpdate(
    UpdateKind kind, std::span<const Gradient> gradients, ThreadPool& pool) {
  auto update = std::make_unique<Update>(*this);
  RETURN_IF_ERROR(update->Prepare(kind, gradients, pool));
  return update;
}

absl::StatusOr<LoDTensor> DenseBlock::GatherRows(std::span<const int64_t> ids, ThreadPool& pool,
                                                 std::vector<int64_t>* absent, uint64_t& steps) {
  RETURN_IF_ERROR(CheckRows(ids));
  if (absent != nullptr) absent->clear();
  ASSIGN_OR_RETURN(LoDTensor out,
                   params::AllocateIn(budget_, DType::kFloat32, {std::ssize(ids), width_}));
  // Holding the version instead of the lock would make a step copy the whole parameter.
  const std::shared_lock lock(mutex_);
  steps = steps_;
  const float* value = tensors_[0].span<float>().data();
  params::ForRowBatches(&pool, std::ssize(ids), width_, [&](int64_t begin, int64_t end) {
    std::array<const float*, params::kRowBatch> batch;
    for (int64_t i = begin; i < end; ++i) batch[i - begin] = value + (ids[i] - first_row_) * width_;
    params::GatherRows(std::span(batch).first(end - begin), width_,
                       out.span<float>().data() + begin * width_);
  });
  return out;
}

absl::StatusOr<std::unique_ptr<PreparedChange>> DenseBlock::PrepareUse(std::span<const RowUse>,
                                                                       ThreadPool&) {
  return std::unique_ptr<PreparedChange>();
}

absl::StatusOr<RowPointers> DenseBlock::PointAtRows(std::span<const int64_t> ids, ThreadPool& pool,
                                                    std::vector<int64_t>* absent, uint64_t& steps) {
  ASSIGN_OR_RETURN(LoDTensor rows, GatherRows(ids, pool, absent, steps));
  return params::PointAtCopies(std::move(rows), budget_);
}

void DenseBlock::SetLearningRate(double lr) {
  const std::unique_lock lock(mutex_);
  params::SetRate(optimizer_, lr);
}

Optimizer DenseBlock::optimizer() const {
  const std::shared_lock lock(mutex_);
  return optimizer_;
}

void DenseBlock::SetOptimizer(const Optimizer& optimizer) {
  const std::unique_lock lock(mutex_);
  optimizer_ = optimizer;
}

absl::StatusOr<std::unique_ptr<DenseBlock>> DenseBlock::CopyWithFreshState(
    const Optimizer& optimizer, uint64_t steps) const {
  DenseSnapshot part = Snapshot();
  part.optimizer = optimizer;
  part.optimizer_start = part.steps - steps;
  part.state.clear();
  return Adopt(std::move(part), budget_);
}

// Even a step on one row copies the whole block if a reader holds the current version.
uint64_t DenseBlock::BytesTouchedByUpdate(const Variable& gradient) const {
  return 2 * bytes() + params::BytesOf(gradient);
}

int64_t DenseBlock::rows() const { return RowCount(dims_); }

uint64_t DenseBlock::bytes() const {
  return rows() * (width_ + layout_.arrays * layout_.width) * sizeof(float);
}

absl::Status DenseBlock::CheckRows(std::span<const int64_t> ids) const {
  const int64_t end = first_row_ + rows();
  for (const int64_t id : ids) {
    if (id >= first_row_ && id < end) continue;
    if (id < 0 || id >= height_) return OutOfRange("row ", id, " is outside height ", height_);
    return OutOfRange("row ", id, " is outside this server's rows [", first_row_, ", ", end, ")");
  }
  return absl::OkStatus();
}

void DenseBlock::SumDensely(std::span<const Gradient> gradients, int64_t first, int64_t count,
                            float* sum, ThreadPool& pool) const {
  const int64_t grain = std::max(RowGrain(width_), count / (pool.size() + 1) + 1);
  pool.ParallelFor(count, grain, [&](int64_t from, int64_t to) {
    float* part = sum + from * width_;
    const int64_t begin = first + from;
    const int64_t end = first + to;
    std::fill_n(part, (end - begin) * width_, params::kEmptySum);
    for (const Gradient& gradient : gradients) {
      const params::Term term = params::TermOf(gradient);
      if (params::IsDense(gradient)) {
        params::AddElements(term, begin * width_, (end - begin) * width_, part);
      } else {
        params::AddRows(term, std::get<SelectedRows>(gradient.value).rows(), width_,
                        first_row_ + begin, first_row_ + end, part);
      }
    }
  });
}

}  // namespace sluice
