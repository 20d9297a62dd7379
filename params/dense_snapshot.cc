#include "params/dense_snapshot.h"

#include <algorithm>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "params/parameter.h"
#include "params/sum.h"

namespace sluice::params {
namespace {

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
  if (StepsOfOptimizer(piece.steps, piece.optimizer_start) < 0) {
    return InvalidArgument("its optimizer began after its last step");
  }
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

absl::StatusOr<DenseSnapshot> JoinPieces(std::span<const DenseSnapshot> pieces, int64_t begin,
                                         int64_t end, const MemoryBudget& budget) {
  if (pieces.empty()) return InvalidArgument("there are no pieces to restore from");
  const DenseSnapshot& first = pieces[0];
  for (const DenseSnapshot& piece : pieces) RETURN_IF_ERROR(CheckPiece(piece, first));
  Dims dims = first.value.dims();
  if (!dims.empty()) dims[0] = end - begin;
  DenseSnapshot start{first.optimizer, first.steps, begin, first.height};
  start.optimizer_start = first.optimizer_start;
  ASSIGN_OR_RETURN(start.value, AllocateIn(budget, DType::kFloat32, dims));
  RETURN_IF_ERROR(CheckPart(start.value, begin, start.height));
  RETURN_IF_ERROR(AllocateState(start, budget));
  for (int64_t row = begin; row < EndRow(start);) {
    const auto piece = std::find_if(pieces.begin(), pieces.end(), [row](const DenseSnapshot& part) {
      return part.first_row <= row && row < EndRow(part);
    });
    if (piece == pieces.end()) return InvalidArgument("no piece holds row ", row);
    row = CopyRows(*piece, start, row);
  }
  return start;
}

}  // namespace sluice::params
