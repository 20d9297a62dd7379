#include "server/store/declared_parameter.h"

#include <algorithm>
#include <utility>

#include "cluster/shard_map.h"
#include "core/log.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"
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
  std::string rule = optimizer.ok() ? Describe(*optimizer) : "an unknown optimizer";
  if (declaration.imported()) rule = "imported values";
  if (declaration.imported() && declaration.has_table()) {
    return Cat("a table of width ", declaration.table().width(), " with ", rule);
  }
  if (declaration.has_table()) {
    return Cat("a table {", declaration.table().ShortDebugString(), "} with ", rule);
  }
  return Cat(FormatDims(DeclaredDims(declaration)), " in ", std::max(1U, declaration.parts()),
             " parts with ", rule);
}

bool HasSameSettings(const v1::Declare& a, const v1::Declare& b) {
  return DecodeTable(a) == DecodeTable(b) && a.imported() == b.imported();
}

absl::Status ExistsAs(const v1::Declare& own, const v1::Declare& other, const char* way_out = "") {
  return AlreadyExists("it exists as ", DescribeDeclaration(own), ", not as ",
                       DescribeDeclaration(other), way_out);
}

}  // namespace

DeclaredParameter::DeclaredParameter(v1::Declare declaration, std::unique_ptr<Parameter> parameter,
                                     bool inherited)
    : name_(declaration.name()),
      is_table_(declaration.has_table()),
      inherited_(inherited),
      parts_(std::max(1U, declaration.parts())),
      row_width_(is_table_ ? declaration.table().width() : RowWidth(DeclaredDims(declaration))),
      height_(is_table_ ? declaration.table().height() : RowCount(DeclaredDims(declaration))),
      awaits_declaration_(inherited),
      imported_(declaration.imported()),
      declaration_(std::move(declaration)),
      parameter_(std::move(parameter)) {}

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
  const bool imported = declaration.imported();
  return std::make_shared<DeclaredParameter>(std::move(declaration), std::move(parameter),
                                             imported);
}

v1::Declare DeclaredParameter::declaration() const {
  MutexLock lock(mutex_);
  return declaration_;
}

std::shared_ptr<Parameter> DeclaredParameter::parameter() const {
  MutexLock lock(mutex_);
  return parameter_;
}

absl::Status DeclaredParameter::CheckShape(const v1::Declare& other) const {
  const v1::Declare own = declaration();
  // An exported file does not say what height a table had.
  const bool any_height = own.imported() || other.imported();
  const bool same = is_table_ == other.has_table() &&
                    own.table().width() == other.table().width() &&
                    (any_height || own.table().height() == other.table().height()) &&
                    DeclaredDims(own) == DeclaredDims(other) && own.part() == other.part() &&
                    parts_ == std::max(1U, other.parts());
  if (same) return absl::OkStatus();
  return ExistsAs(own, other,
                  awaits_declaration_ ? "; its shape cannot change, so drop it first" : "");
}

absl::Status DeclaredParameter::CheckSame(const v1::Declare& other) const {
  RETURN_IF_ERROR(CheckShape(other));
  const v1::Declare own = declaration();
  return HasSameSettings(own, other) ? absl::OkStatus() : ExistsAs(own, other);
}

absl::StatusOr<Change> DeclaredParameter::PrepareRedeclare(const v1::Declare& other) {
  if (!awaits_declaration_ || HasSameSettings(declaration(), other)) {
    awaits_declaration_ = false;
    return Change();
  }
  ASSIGN_OR_RETURN(const TableOptions settings, DecodeTable(other));
  ASSIGN_OR_RETURN(Change change, PrepareSettings(settings));
  return [this, other, change = std::move(change)]() mutable {
    change();
    if (!imported_) LogInfo(Cat(Quote(name_), " goes on as ", DescribeDeclaration(other)));
    if (is_table_) height_ = other.table().height();
    MutexLock lock(mutex_);
    declaration_ = other;
    awaits_declaration_ = imported_ = false;
  };
}

absl::StatusOr<Change> DeclaredParameter::PrepareSetOptimizer(const Optimizer& optimizer,
                                                              uint64_t ticket,
                                                              std::optional<uint64_t> restart_at) {
  TableOptions settings = is_table_ ? table()->options() : TableOptions();
  settings.optimizer = optimizer;
  ASSIGN_OR_RETURN(Change change, PrepareSettings(settings, restart_at));
  return [this, ticket, change = std::move(change)]() mutable {
    change();
    if (ticket != 0) optimizer_ticket_ = ticket;
  };
}

absl::StatusOr<Change> DeclaredParameter::PrepareSettings(const TableOptions& settings,
                                                          std::optional<uint64_t> restart_at) {
  const Optimizer before = parameter()->optimizer();
  RETURN_IF_ERROR(is_table_ ? CheckTableOptions(settings) : CheckOptimizer(settings.optimizer));
  if (is_table_) RETURN_IF_ERROR(table()->CheckRowsFit(settings));
  if (params::KeepsStateAt(before, settings.optimizer, restart_at)) {
    return [this, settings] {
      is_table_ ? table()->SetOptions(settings) : parameter()->SetOptimizer(settings.optimizer);
    };
  }
  absl::StatusOr<std::shared_ptr<Parameter>> fresh;
  if (is_table_) {
    fresh = table()->CopyWithFreshState(settings, restart_at.value_or(0));
  } else {
    fresh = dense()->CopyWithFreshState(settings.optimizer, restart_at.value_or(0));
  }
  RETURN_IF_ERROR(Annotate(fresh.status(), "to copy it for ", Describe(settings.optimizer)));
  // The change keeps the old object, which is thus freed after the commit point's locks.
  const bool loses_state = !restart_at && parameter()->optimizer_steps() > 0;
  return
      [this, loses_state, before, after = settings.optimizer, other = *std::move(fresh)]() mutable {
        if (loses_state) {
          LogWarning(Cat(Quote(name_), " starts with fresh optimizer state, since that of ",
                         Describe(before), " does not serve ", Describe(after)));
        }
        MutexLock lock(mutex_);
        parameter_.swap(other);
      };
}

absl::Status DeclaredParameter::CheckIds(std::span<const int64_t> ids) const {
  const int64_t height = height_;
  if (!is_table_ && height == 0 && !ids.empty())
    return OutOfRange("row ", ids[0], " is outside height 0");
  return params::CheckHeight(ids, height);
}

v1::Placement DeclaredParameter::Locate() const {
  v1::Placement placement;
  MutexLock lock(mutex_);
  placement.set_version(VersionAfter(parameter_->steps()));
  placement.set_trainable(true);
  placement.set_inherited(inherited_);
  placement.set_awaits_declaration(awaits_declaration_);
  placement.set_parts(parts_);
  v1::Value& shape = *placement.mutable_shape();
  shape.set_name(declaration_.name());
  shape.set_dtype(static_cast<int>(DType::kFloat32));
  if (declaration_.has_table()) {
    placement.set_table(true);
    const v1::Declare::Table& table = declaration_.table();
    placement.set_pads(table.has_padding_id());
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

v1::Placement DeclaredParameter::LocateWithOptimizer() const {
  v1::Placement placement = Locate();
  placement.set_optimizer_ticket(optimizer_ticket_);
  if (!imported_) *placement.mutable_optimizer() = EncodeOptimizer(parameter()->optimizer());
  return placement;
}

absl::StatusOr<Variable> DeclaredParameter::Read(uint64_t* steps) const {
  if (is_table_) return table()->ReadAll(steps);
  return dense()->Read(DType::kFloat32, steps);
}

}  // namespace sluice
