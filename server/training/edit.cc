#include "server/training/edit.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "params/update_cost.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

uint64_t BytesOfRows(uint64_t rows, int64_t width, const Optimizer& optimizer) {
  return params::GrowthBytesOfRows(rows,
                                   params::StrideOf({.width = width, .optimizer = optimizer}));
}

// What it takes to give `target` the first state of that optimizer.
uint64_t BytesOfFreshState(const DeclaredParameter& target, const Optimizer& optimizer) {
  const uint64_t rows = target.parameter()->rows();
  if (target.is_table()) return BytesOfRows(rows, target.row_width(), optimizer);
  const params::StateLayout layout = params::LayoutFor(optimizer, target.row_width());
  return rows * layout.arrays * layout.width * sizeof(float);
}

Change CommitLater(std::unique_ptr<PreparedChange> change, ThreadPool& pool) {
  return [change = std::move(change), &pool] { change->Commit(pool); };
}

}  // namespace

absl::StatusOr<std::unique_ptr<Edit>> Edit::Check(const Dependencies& with, EditCommand command,
                                                  const Caller& caller) {
  auto edit = std::make_unique<Edit>(with, std::move(command), caller);
  RETURN_IF_ERROR(edit->FindTargets());
  for (const ParameterPtr& target : edit->targets_) {
    RETURN_IF_ERROR(edit->Explain(edit->CheckAgainst(*target), target->name()));
  }
  return edit;
}

absl::Status Edit::Explain(const absl::Status& status, const std::string& name) const {
  constexpr std::array kVerbs = {"set rows of ", "delete rows of ",       "set ",
                                 "drop ",        "set the optimizer of ", "declare "};
  return status.ok() ? status : Annotate(status, kVerbs.at(command_.kind), Quote(name));
}

absl::Status Edit::FindTargets() {
  const bool goes_to_all =
      command_.phase == v1::Edit::RESERVE && (command_.kind == v1::Edit::DROP || ChangesSettings());
  if (command_.names.empty()) {
    targets_ = with_.variables.Parameters();
    std::erase_if(targets_, [](const ParameterPtr& target) { return target->imported(); });
  }
  std::sort(command_.names.begin(), command_.names.end());
  for (const std::string& name : command_.names) {
    if (!targets_.empty() && targets_.back()->name() == name) continue;
    absl::StatusOr<ParameterPtr> found = with_.variables.FindParameter(name);
    if (goes_to_all && absl::IsNotFound(found.status())) continue;
    RETURN_IF_ERROR(Explain(found.status(), name));
    targets_.push_back(*std::move(found));
  }
  return absl::OkStatus();
}

absl::Status Edit::CheckAgainst(const DeclaredParameter& target) const {
  if (command_.kind == v1::Edit::DROP) return absl::OkStatus();
  if (command_.kind == v1::Edit::DECLARE) {
    RETURN_IF_ERROR(target.CheckShape(command_.declaration));
    if (!target.awaits_declaration()) return target.CheckSame(command_.declaration);
    if (!target.is_table()) return absl::OkStatus();
    ASSIGN_OR_RETURN(const TableOptions options, DecodeTable(command_.declaration));
    RETURN_IF_ERROR(CheckTableOptions(options));
    return target.table()->CheckRowsFit(options);
  }
  if (command_.kind == v1::Edit::SET_OPTIMIZER) {
    if (target.imported()) return FailedPrecondition("it was imported; declare it first");
    if (!target.is_table()) return absl::OkStatus();
    TableOptions options = target.table()->options();
    options.optimizer = command_.optimizer;
    return CheckTableOptions(options);
  }
  if (command_.kind == v1::Edit::SET_VALUE) {
    if (target.is_table()) return InvalidArgument("it is a table; set its rows");
    const auto& value = std::get<LoDTensor>(command_.value);
    RETURN_IF_ERROR(target.dense()->CheckValue(value, command_.array.value_or(0)));
    return AllFinite(value) ? absl::OkStatus() : InvalidArgument("the value holds NaN or infinity");
  }
  if (!target.is_table()) return InvalidArgument("it is a dense parameter, not a table");
  const auto* rows = std::get_if<SelectedRows>(&command_.value);
  return rows != nullptr
             ? target.table()->CheckNewRows(*rows, with_.pool, command_.array.value_or(0))
             : absl::OkStatus();
}

absl::Status Edit::Reserve() {
  reserved_ = true;
  if (command_.kind == v1::Edit::SET_ROWS) return Explain(ReserveRows(), targets_[0]->name());
  if (!ChangesSettings()) return absl::OkStatus();
  for (const ParameterPtr& target : targets_) {
    if (command_.kind == v1::Edit::DECLARE && target->CheckSame(command_.declaration).ok())
      continue;
    if (params::KeepsStateAt(target->parameter()->optimizer(), command_.optimizer,
                             command_.restart_at))
      continue;
    RETURN_IF_ERROR(
        Explain(funds_.Grow(BytesOfFreshState(*target, command_.optimizer)), target->name()));
  }
  return absl::OkStatus();
}

absl::Status Edit::ReserveRows() {
  const auto& rows = std::get<SelectedRows>(command_.value);
  const int64_t width = targets_[0]->row_width();
  promising_ = targets_[0]->table();
  const uint64_t growth = BytesOfRows(rows.rows().size(), width, promising_->optimizer());
  // With plenty of memory, every id is taken to be new, which spares a search for those that are.
  const bool plenty = funds_.Grow(growth, with_.budget.limit() / 8).ok();
  ASSIGN_OR_RETURN(promise_, promising_->PromiseNewRows(rows, /*grow=*/!plenty, with_.pool));
  return funds_.Grow(params::ScratchBytesOfRows(rows.rows().size(), 0));
}

absl::StatusOr<Change> Edit::Prepare(DeclaredParameter& target) {
  if (with_.variables.FindParameter(target.name()).value_or(nullptr).get() != &target) {
    return Aborted("it was dropped, or returned to a checkpoint, meanwhile");
  }
  // Another edit may have changed the optimizer since the first check.
  if (command_.array > 0U) RETURN_IF_ERROR(CheckAgainst(target));
  switch (command_.kind) {
    case v1::Edit::SET_ROWS: {
      const auto& rows = std::get<SelectedRows>(command_.value);
      ASSIGN_OR_RETURN(auto change,
                       target.table()->PrepareSetRows(rows, with_.pool, command_.array));
      return CommitLater(std::move(change), with_.pool);
    }
    case v1::Edit::DELETE_ROWS: {
      const auto ids = std::get<LoDTensor>(command_.value).span<const int64_t>();
      ASSIGN_OR_RETURN(auto change, target.table()->PrepareDeleteRows(ids));
      return CommitLater(std::move(change), with_.pool);
    }
    case v1::Edit::SET_VALUE:
      return [this, &target] {
        target.dense()->SetValue(std::get<LoDTensor>(std::move(command_.value)),
                                 command_.array.value_or(0));
      };
    case v1::Edit::DECLARE:
      with_.variables.NoteDeclaration(command_.declaration);
      return target.PrepareRedeclare(command_.declaration);
    case v1::Edit::DROP:
      return with_.variables.PrepareDrop(target.name());
    default:
      return target.PrepareSetOptimizer(command_.optimizer, by_trainer_ ? 0 : command_.ticket,
                                        command_.restart_at);
  }
}

absl::Status Edit::Commit(Call& call) {
  using enum CommitPoint::Extent;
  const CommitPoint::Extent extent = command_.kind == v1::Edit::DROP ? kEverything
                                     : ChangesSettings()             ? kStep
                                                                     : kParameters;
  RETURN_IF_ERROR(with_.commit_point.CommitCall(extent, call, [&]() -> absl::StatusOr<Change> {
    const bool promised = reserved_ || MemoryBudget::Spending::current().promised;
    const MemoryBudget::Spending spending({&funds_, &with_.spare, promised});
    std::vector<Change> changes;
    for (const ParameterPtr& target : targets_) {
      absl::StatusOr<Change> change = Prepare(*target);
      RETURN_IF_ERROR(Explain(change.status(), target->name()));
      if (*change) changes.push_back(*std::move(change));
    }
    if (changes.empty()) return Change();
    return [changes = std::move(changes)]() mutable {
      for (Change& change : changes) change();
    };
  }));
  with_.variables.WakeWaitersForUpdates();
  return absl::OkStatus();
}

}  // namespace sluice
