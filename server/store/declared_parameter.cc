#include "server/store/declared_parameter.h"

#include <algorithm>

#include "cluster/shard_map.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

Dims DeclaredDims(const v1::Declare& declaration) {
  return {declaration.dims().begin(), declaration.dims().end()};
}

int64_t PartBegin(const v1::Declare& declaration, int64_t part) {
  return FirstRowOfPart(RowCount(DeclaredDims(declaration)), std::max(1U, declaration.parts()),
                        part);
}

absl::StatusOr<std::unique_ptr<Parameter>> CreateDense(const v1::Declare& declaration,
                                                       std::vector<NamedVariable> values,
                                                       const MemoryBudget& budget) {
  Dims dims = DeclaredDims(declaration);
  RETURN_IF_ERROR(ByteSize(DType::kFloat32, dims).status());
  const int64_t height = RowCount(dims);
  const uint32_t parts = std::max(1U, declaration.parts());
  if (declaration.part() >= parts || (parts > 1 && parts > height)) {
    return InvalidArgument(height, " rows have no part ", declaration.part(), " of ", parts);
  }
  const int64_t first = PartBegin(declaration, declaration.part());
  if (!dims.empty()) dims[0] = PartBegin(declaration, declaration.part() + 1) - first;
  auto* initial = values.size() == 1 ? std::get_if<LoDTensor>(&values[0].value) : nullptr;
  if (initial == nullptr || initial->dtype() != DType::kFloat32 || initial->dims() != dims) {
    return InvalidArgument("its first values must be ", FormatShape(DType::kFloat32, dims));
  }
  if (!AllFinite(*initial)) return InvalidArgument("its first values hold NaN or infinity");
  ASSIGN_OR_RETURN(const Optimizer optimizer, DecodeOptimizer(declaration.optimizer()));
  return DenseBlock::Create(std::move(*initial), first, height, optimizer, budget);
}

std::string DescribeDeclaration(const v1::Declare& declaration) {
  const absl::StatusOr<Optimizer> optimizer = DecodeOptimizer(declaration.optimizer());
  const std::string rule = optimizer.ok() ? Describe(*optimizer) : "an unknown optimizer";
  if (declaration.has_table()) {
    return Cat("a table {", declaration.table().ShortDebugString(), "} with ", rule);
  }
  return Cat(FormatDims(DeclaredDims(declaration)), " in ", std::max(1U, declaration.parts()),
             " parts with ", rule);
}

}  // namespace

absl::StatusOr<ParameterPtr> DeclaredParameter::Create(v1::Declare declaration,
                                                       std::vector<NamedVariable> values,
                                                       int servers, const MemoryBudget& budget) {
  std::unique_ptr<Parameter> parameter;
  if (declaration.has_table()) {
    ASSIGN_OR_RETURN(const TableOptions options, DecodeTable(declaration));
    ASSIGN_OR_RETURN(parameter, Table::Create(options, servers, budget));
  } else {
    ASSIGN_OR_RETURN(parameter, CreateDense(declaration, std::move(values), budget));
  }
  return std::make_shared<DeclaredParameter>(std::move(declaration), std::move(parameter));
}

int64_t DeclaredParameter::row_width() const {
  return declaration_.has_table() ? declaration_.table().width()
                                  : RowWidth(DeclaredDims(declaration_));
}

absl::Status DeclaredParameter::CheckSame(const v1::Declare& other) const {
  const bool same = DecodeTable(declaration_) == DecodeTable(other) &&
                    declaration_.has_table() == other.has_table() &&
                    DeclaredDims(declaration_) == DeclaredDims(other) &&
                    declaration_.part() == other.part() &&
                    std::max(1U, declaration_.parts()) == std::max(1U, other.parts());
  if (same) return absl::OkStatus();
  return AlreadyExists("it exists as ", DescribeDeclaration(declaration_), ", not as ",
                       DescribeDeclaration(other));
}

absl::Status DeclaredParameter::CheckIds(std::span<const int64_t> ids) const {
  const bool is_table = declaration_.has_table();
  const int64_t height =
      is_table ? declaration_.table().height() : RowCount(DeclaredDims(declaration_));
  if (is_table && height == 0) return absl::OkStatus();
  for (const int64_t id : ids) {
    if (id < 0 || id >= height) return OutOfRange("row ", id, " is outside height ", height);
  }
  return absl::OkStatus();
}

v1::Placement DeclaredParameter::Locate() const {
  v1::Placement placement;
  placement.set_version(version());
  placement.set_trainable(true);
  placement.set_parts(std::max(1U, declaration_.parts()));
  v1::Value& shape = *placement.mutable_shape();
  shape.set_name(declaration_.name());
  shape.set_dtype(static_cast<int>(DType::kFloat32));
  if (declaration_.has_table()) {
    placement.set_table(true);
    const v1::Declare::Table& table = declaration_.table();
    placement.set_limits_rows(table.max_bytes() != 0 && !table.evict_when_full() &&
                              table.admit_after() <= 1);
    shape.set_kind(v1::Value::SELECTED_ROWS);
    shape.set_height(declaration_.table().height());
    shape.add_dims(parameter_->rows());
    shape.add_dims(declaration_.table().width());
  } else {
    *shape.mutable_dims() = declaration_.dims();
  }
  return placement;
}

absl::StatusOr<Variable> DeclaredParameter::Read(uint64_t* steps) const {
  if (table() != nullptr) return table()->ReadAll(steps);
  return dense()->Read(DType::kFloat32, steps);
}

}  // namespace sluice
