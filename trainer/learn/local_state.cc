#include "trainer/learn/local_state.h"

#include <algorithm>

#include "core/resume_scope.h"
#include "core/status.h"
#include "executor/ops/update.h"

namespace sluice::trainer {
namespace {

std::string SavedStateOf(const std::string& name) { return kResumeScope + ops::StateOf(name); }

absl::StatusOr<LoDTensor> CopyOutOf(const Scope& scope, const std::string& name, Place place) {
  ASSIGN_OR_RETURN(const LoDTensor tensor, scope.Get<LoDTensor>(name));
  return tensor.CopyTo(place);
}

// Copies `count` columns, from column `first` of one matrix to column `at` of another.
void CopyColumnsOnHost(const LoDTensor& from, int64_t first, int64_t count, const LoDTensor& to,
                       int64_t at) {
  for (int64_t row = 0; row < from.dims()[0]; ++row) {
    std::copy_n(from.span<float>().data() + row * from.dims()[1] + first, count,
                to.span<float>().data() + row * to.dims()[1] + at);
  }
}

absl::StatusOr<LoDTensor> ColumnsOf(const LoDTensor& matrix, int64_t first, int64_t end) {
  ASSIGN_OR_RETURN(LoDTensor part,
                   LoDTensor::Allocate(DType::kFloat32, {matrix.dims()[0], end - first}));
  CopyColumnsOnHost(matrix, first, end - first, part, 0);
  return part;
}

absl::StatusOr<LoDTensor> SideBySide(const LoDTensor& left, const LoDTensor& right) {
  for (const LoDTensor* part : {&left, &right}) {
    if (part->dtype() != DType::kFloat32 || part->dims().size() != 2 ||
        part->dims()[0] != left.dims()[0]) {
      return DataLoss("the saved table and its optimizer state do not fit together");
    }
  }
  const int64_t width = left.dims()[1];
  ASSIGN_OR_RETURN(LoDTensor whole,
                   LoDTensor::Allocate(DType::kFloat32, {left.dims()[0], width + right.dims()[1]}));
  CopyColumnsOnHost(left, 0, width, whole, 0);
  CopyColumnsOnHost(right, 0, right.dims()[1], whole, width);
  return whole;
}

}  // namespace

std::vector<std::string> LocalState::Names() const {
  std::vector<std::string> names;
  for (const Parameter& parameter : model.dense) {
    names.insert(names.end(), {parameter.name, SavedStateOf(parameter.name)});
  }
  if (table != nullptr) names.insert(names.end(), {kTableIds, kTable, SavedStateOf(kTable)});
  return names;
}

absl::StatusOr<std::vector<NamedVariable>> LocalState::Capture() const {
  const Scope scope = executor.scope(0);
  std::vector<NamedVariable> saved;
  for (const std::string& name : DenseNames(model)) {
    ASSIGN_OR_RETURN(const LoDTensor weights, CopyOutOf(scope, name, Place::Host()));
    ASSIGN_OR_RETURN(const LoDTensor state, CopyOutOf(scope, ops::StateOf(name), Place::Host()));
    saved.insert(saved.end(), {{name, weights}, {SavedStateOf(name), state}});
  }
  if (table == nullptr) return saved;
  const int64_t width = model.table.value().dims()[1];
  ASSIGN_OR_RETURN(const SelectedRows rows, table->Export(true));
  const Dims& dims = rows.value().dims();
  ASSIGN_OR_RETURN(const LoDTensor ids,
                   LoDTensor::Wrap(DType::kInt64, {dims[0]}, rows.rows_buffer()));
  ASSIGN_OR_RETURN(const LoDTensor weights, ColumnsOf(rows.value(), 0, width));
  ASSIGN_OR_RETURN(const LoDTensor state, ColumnsOf(rows.value(), width, dims[1]));
  saved.insert(saved.end(), {{kTableIds, ids}, {kTable, weights}, {SavedStateOf(kTable), state}});
  return saved;
}

absl::Status LocalState::Restore(const Scope& saved) const {
  for (int i = 0; i < places.size(); ++i) {
    for (const std::string& name : DenseNames(model)) {
      ASSIGN_OR_RETURN(const LoDTensor weights, CopyOutOf(saved, name, places[i]));
      ASSIGN_OR_RETURN(const LoDTensor state, CopyOutOf(saved, SavedStateOf(name), places[i]));
      executor.scope(i).Set(name, weights);
      executor.scope(i).Set(ops::StateOf(name), state);
    }
  }
  if (table == nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const LoDTensor ids, saved.Get<LoDTensor>(kTableIds));
  ASSIGN_OR_RETURN(const LoDTensor weights, saved.Get<LoDTensor>(kTable));
  ASSIGN_OR_RETURN(const LoDTensor state, saved.Get<LoDTensor>(SavedStateOf(kTable)));
  ASSIGN_OR_RETURN(LoDTensor whole, SideBySide(weights, state));
  ASSIGN_OR_RETURN(const SelectedRows rows, SelectedRows::Wrap(ids.buffer(), 0, std::move(whole)));
  return table->Import(rows);
}

absl::Status ImportWeights(const SelectedRows& weights, ops::LocalTable& table) {
  const Dims& dims = weights.value().dims();
  ASSIGN_OR_RETURN(const SelectedRows before, table.Export(true));
  ASSIGN_OR_RETURN(LoDTensor whole,
                   LoDTensor::Zeros(DType::kFloat32, {dims[0], before.value().dims()[1]}));
  CopyColumnsOnHost(weights.value(), 0, dims[1], whole, 0);
  ASSIGN_OR_RETURN(const SelectedRows rows,
                   SelectedRows::Wrap(weights.rows_buffer(), 0, std::move(whole)));
  return table.Import(rows);
}

}  // namespace sluice::trainer
