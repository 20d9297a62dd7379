#include "client/training/geo_trainer.h"

#include <algorithm>
#include <charconv>

#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/sum.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

// A table's copy forgets a row, with its optimizer state, after this many pushes without it. An
// exchange always comes sooner, so no change is forgotten.
constexpr int kRememberedPushes = 4096;

std::span<const int64_t> ListedRows(const Variable& gradient) {
  const auto* sparse = std::get_if<SelectedRows>(&gradient);
  return sparse ? sparse->rows() : std::span<const int64_t>();
}

void AppendIds(std::vector<int64_t>& to, std::span<const int64_t> ids) {
  to.insert(to.end(), ids.begin(), ids.end());
}

bool IsChosen(const std::vector<std::string>& names, const std::string& name) {
  return names.empty() || std::find(names.begin(), names.end(), name) != names.end();
}

// out = (now - base) * share
void Subtract(std::span<const float> now, const float* base, float share, float* out) {
  for (size_t i = 0; i < now.size(); ++i) out[i] = (now[i] - base[i]) * share;
}

// Moves the items for which `local` holds to `to`.
template <typename T, typename Predicate>
void MoveMatching(std::vector<T>& from, std::vector<T>& to, const Predicate& local) {
  const auto rest = std::stable_partition(from.begin(), from.end(), local);
  to.assign(std::make_move_iterator(from.begin()), std::make_move_iterator(rest));
  from.erase(from.begin(), rest);
}

}  // namespace

void GeoTrainer::Declare(const std::string& name, const Dims& dims, const Optimizer& optimizer) {
  if (const auto known = dense_.find(name); known != dense_.end() && known->second.dims == dims)
    return;
  Forget(name);
  dense_.emplace(name, DenseCopy{dims, optimizer});
}

absl::Status GeoTrainer::DeclareTable(const std::string& name, const TableOptions& options) {
  if (const auto known = tables_.find(name); known != tables_.end() &&
                                             known->second.options.width == options.width &&
                                             known->second.options.height == options.height) {
    return absl::OkStatus();
  }
  // The copy has no admission rule and no memory limit, because the servers enforce those.
  const TableOptions local{.width = options.width,
                           .height = options.height,
                           .optimizer = options.optimizer,
                           .evict_after_idle_steps = kRememberedPushes};
  ASSIGN_OR_RETURN(std::unique_ptr<Table> table, Table::Create(local, 1, MemoryBudget()));
  Forget(name);
  tables_.emplace(name, TableCopy{local, std::move(table)});
  return absl::OkStatus();
}

void GeoTrainer::SetLearningRate(double lr, const std::vector<std::string>& names) {
  for (auto& [name, copy] : dense_) {
    if (!IsChosen(names, name)) continue;
    params::SetRate(copy.optimizer, lr);
    if (copy.parameter) copy.parameter->SetLearningRate(lr);
  }
  for (auto& [name, copy] : tables_) {
    if (IsChosen(names, name)) copy.table->SetLearningRate(lr);
  }
}

absl::Status GeoTrainer::SetOptimizer(const Optimizer& optimizer,
                                      const std::vector<std::string>& names,
                                      std::optional<uint64_t> restart_at) {
  for (auto& [name, copy] : dense_) {
    if (!IsChosen(names, name)) continue;
    if (copy.parameter != nullptr && !params::KeepsStateAt(copy.optimizer, optimizer, restart_at)) {
      ASSIGN_OR_RETURN(copy.parameter, copy.parameter->CopyWithFreshState(optimizer));
    }
    if (copy.parameter != nullptr) copy.parameter->SetOptimizer(optimizer);
    copy.optimizer = optimizer;
  }
  for (auto& [name, copy] : tables_) {
    if (!IsChosen(names, name)) continue;
    copy.options.optimizer = optimizer;
    if (!params::KeepsStateAt(copy.table->optimizer(), optimizer, restart_at)) {
      ASSIGN_OR_RETURN(copy.table, copy.table->CopyWithFreshState(copy.options));
    }
    copy.table->SetOptimizer(optimizer);
  }
  return absl::OkStatus();
}

absl::Status GeoTrainer::AdoptOptimizer(const v1::Placement& layout) {
  if (!layout.has_optimizer()) return absl::OkStatus();
  const uint64_t ticket = layout.optimizer_ticket();
  const auto [seen, first] = tickets_.try_emplace(layout.shape().name(), 0);
  const bool is_new = std::exchange(seen->second, ticket) != ticket;
  if (!is_new && !(first && layout.inherited())) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Optimizer optimizer, DecodeOptimizer(layout.optimizer()));
  return SetOptimizer(optimizer, {layout.shape().name()});
}

absl::Status GeoTrainer::Flush() {
  bool refused = false;
  if (pushes_ > 0) return Exchange({}, refused);
  MakeAllStale();
  return absl::OkStatus();
}

absl::Status GeoTrainer::ForgetRows(const std::string& table, std::span<const int64_t> ids) {
  RETURN_IF_ERROR(Flush());
  const auto copy = tables_.find(table);
  if (copy == tables_.end()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const auto change, copy->second.table->PrepareDeleteRows(ids));
  if (change != nullptr) change->Commit(no_threads_);
  return absl::OkStatus();
}

void GeoTrainer::Forget(const std::string& name) {
  dense_.erase(name);
  tables_.erase(name);
  tickets_.erase(name);
}

absl::StatusOr<Scope> GeoTrainer::Train(const Step& step) {
  if (step.pushes && finished_)
    return FailedPrecondition("this trainer has finished, and cannot push");
  Step direct{.reads = step.reads, .options = {.read_only = step.options.read_only}};
  const Reads local = TakeLocal(direct.reads, step.options);
  Needs needs;
  for (const std::string& name : local.parameters) needs.try_emplace(name);
  for (const RowLookup& lookup : local.rows) {
    RETURN_IF_ERROR(Annotate(CheckLookup(lookup), "look up ", Quote(lookup.table)));
    AppendIds(needs[lookup.table], lookup.ids.span<int64_t>());
  }
  bool refused = false;
  if (step.pushes) {
    // The last exchange was refused. Until one is taken, so is every push, which then changes
    // nothing.
    if (ExchangeIsDue()) RETURN_IF_ERROR(Exchange({}, refused));
    // As in a synchronous step, an empty batch moves nothing.
    if (step.options.samples > 0) RETURN_IF_ERROR(Push(step.gradients));
    steps_ += step.options.end_step;
    if (step.options.end_step) progress_ = {progress_.steps + 1, step.options.position};
  }
  if (step.pushes && ExchangeIsDue()) {
    const absl::Status status = Exchange(needs, refused);
    // The copies have taken this push, so it has not failed.
    if (!status.ok() && !(refused && absl::IsResourceExhausted(status))) return status;
  }
  RETURN_IF_ERROR(Refresh(needs));

  Scope results = direct.into;
  RETURN_IF_ERROR(ReadCopies(local, results));
  if (!direct.reads.parameters.empty() || !direct.reads.rows.empty()) {
    RETURN_IF_ERROR(remote_(std::move(direct)));
  }
  return results;
}

Progress GeoTrainer::Resume(const std::string& exchanged) {
  const size_t space = std::min(exchanged.find(' '), exchanged.size());
  progress_ = {.position = exchanged.substr(std::min(space + 1, exchanged.size()))};
  std::from_chars(exchanged.data(), exchanged.data() + space, progress_.steps);
  return progress_;
}

absl::Status GeoTrainer::Finish() {
  RETURN_IF_ERROR(Flush());
  finished_ = true;
  dense_.clear();
  tables_.clear();
  return absl::OkStatus();
}

Parameter* GeoTrainer::CopyOf(const std::string& name) const {
  if (const auto dense = dense_.find(name); dense != dense_.end()) {
    return dense->second.parameter.get();
  }
  const auto table = tables_.find(name);
  return table == tables_.end() ? nullptr : table->second.table.get();
}

absl::Status GeoTrainer::CheckLookup(const RowLookup& lookup) const {
  if (lookup.ids.dtype() != DType::kInt64) {
    return InvalidArgument("the ids are ", NameOf(lookup.ids.dtype()), " but must be int64");
  }
  if (lookup.output.empty()) return InvalidArgument("the output needs a name");
  const auto table = tables_.find(lookup.table);
  return params::CheckHeight(lookup.ids.span<int64_t>(),
                             table != tables_.end() ? table->second.options.height
                                                    : RowCount(dense_.at(lookup.table).dims));
}

Reads GeoTrainer::TakeLocal(Reads& reads, const StepOptions& options) const {
  Reads local;
  MoveMatching(reads.parameters, local.parameters,
               [&](const std::string& name) { return dense_.contains(name); });
  MoveMatching(reads.rows, local.rows, [&](const RowLookup& lookup) {
    return dense_.contains(lookup.table) || (tables_.contains(lookup.table) && !options.read_only);
  });
  return local;
}

absl::Status GeoTrainer::Push(const std::vector<NamedVariable>& gradients) {
  Needs dense_needs, row_needs;
  std::map<std::string, std::vector<Gradient>> by_name;
  for (const auto& [name, value] : gradients) {
    if (dense_.contains(name)) {
      dense_needs.try_emplace(name);
    } else if (tables_.contains(name)) {
      AppendIds(row_needs[name], ListedRows(value));
    } else {
      return NotFound("push ", Quote(name),
                      ": this trainer has not declared it, and in geo mode it runs the optimizer");
    }
    by_name[name].push_back({value});
  }
  // Rows are fetched after the checks, because that creates them on the servers.
  RETURN_IF_ERROR(Refresh(dense_needs));
  for (const auto& [name, value] : gradients) {
    RETURN_IF_ERROR(Annotate(CopyOf(name)->Check(value), "push ", Quote(name)));
  }
  RETURN_IF_ERROR(Refresh(row_needs));

  ++pushes_;
  for (const auto& [name, terms] : by_name) {
    RETURN_IF_ERROR(Annotate(CopyOf(name)->Apply(terms, no_threads_), "push ", Quote(name)));
    if (const auto dense = dense_.find(name); dense != dense_.end()) {
      dense->second.changed = true;
      continue;
    }
    TableCopy& copy = tables_.at(name);
    for (const int64_t id : row_needs[name]) {
      if (!std::exchange(copy.fresh.at(id).changed, true)) copy.changed.push_back(id);
    }
  }
  return absl::OkStatus();
}

bool GeoTrainer::ExchangeIsDue() const { return steps_ >= period_ || pushes_ >= kRememberedPushes; }

absl::StatusOr<Reads> GeoTrainer::ReadsFor(const Needs& needs, bool stale_only) const {
  Reads reads;
  for (const auto& [name, wanted] : needs) {
    if (const auto dense = dense_.find(name); dense != dense_.end()) {
      if (!stale_only || !dense->second.base) reads.parameters.push_back(name);
      continue;
    }
    const TableCopy& copy = tables_.at(name);
    std::vector<int64_t> ids = wanted;
    std::erase_if(ids, [&](int64_t id) { return stale_only && copy.fresh.contains(id); });
    if (ids.empty()) continue;
    const std::span<const int64_t> list = ids;
    ASSIGN_OR_RETURN(const auto distinct, FindDistinctIds({&list, 1}, MemoryBudget()));
    reads.rows.push_back({name, distinct.IdsAsTensor(), name});
  }
  return reads;
}

absl::Status GeoTrainer::Refresh(const Needs& needs) {
  ASSIGN_OR_RETURN(const Reads stale, ReadsFor(needs, /*stale_only=*/true));
  if (stale.parameters.empty() && stale.rows.empty()) return absl::OkStatus();
  const Scope fetched;
  RETURN_IF_ERROR(remote_({false, {}, stale, fetched}));
  return InstallFetched(stale, fetched);
}

absl::Status GeoTrainer::Exchange(const Needs& needs, bool& refused) {
  ASSIGN_OR_RETURN(std::vector<NamedVariable> deltas, Deltas());
  ASSIGN_OR_RETURN(const Reads reads, ReadsFor(needs, /*stale_only=*/false));
  const Scope fetched;
  const StepOptions options{.position = std::to_string(progress_.steps) + ' ' + progress_.position};
  const auto refusal = std::make_shared<std::atomic<bool>>(false);
  absl::Status status = remote_({true, std::move(deltas), reads, fetched, options, false, refusal});
  refused = *refusal;
  if (refused) return Annotate(status, "the geo exchange");
  // After any other error some servers may have added the deltas, so they are never sent again.
  MakeAllStale();
  if (status.ok()) return InstallFetched(reads, fetched);
  // A parameter was dropped, and the servers have taken the deltas of the others.
  if (absl::IsNotFound(status)) return status;
  return Annotate(status, "the steps since the last geo exchange may be lost");
}

absl::Status GeoTrainer::InstallFetched(const Reads& fetched, const Scope& values) {
  for (const std::string& name : fetched.parameters) {
    DenseCopy& copy = dense_.at(name);
    ASSIGN_OR_RETURN(const LoDTensor value, values.Get<LoDTensor>(name));
    if (copy.parameter == nullptr) {
      ASSIGN_OR_RETURN(copy.parameter, DenseBlock::Create(value, 0, RowCount(copy.dims),
                                                          copy.optimizer, MemoryBudget()));
    }
    RETURN_IF_ERROR(copy.parameter->Assign(value));
    copy.base = value;
  }
  for (const RowLookup& lookup : fetched.rows) {
    TableCopy& copy = tables_.at(lookup.table);
    ASSIGN_OR_RETURN(const LoDTensor value, values.Get<LoDTensor>(lookup.output));
    ASSIGN_OR_RETURN(const SelectedRows rows, SelectedRows::Wrap(lookup.ids.buffer(), 0, value));
    RETURN_IF_ERROR(Annotate(copy.table->Assign(rows, no_threads_), "fetch ", Quote(lookup.table)));
    size_t offset = copy.bases.size();
    for (const int64_t id : rows.rows()) {
      copy.fresh[id] = {std::exchange(offset, offset + copy.options.width), false};
    }
    const std::span<const float> floats = value.span<float>();
    copy.bases.insert(copy.bases.end(), floats.begin(), floats.end());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<NamedVariable>> GeoTrainer::Deltas() {
  std::vector<NamedVariable> deltas;
  for (auto& [name, copy] : dense_) {
    if (!copy.changed) continue;
    ASSIGN_OR_RETURN(const LoDTensor now, copy.parameter->Read(DType::kFloat32));
    ASSIGN_OR_RETURN(LoDTensor delta, LoDTensor::Allocate(DType::kFloat32, now.dims()));
    Subtract(now.span<float>(), copy.base->span<float>().data(), share_,
             delta.span<float>().data());
    deltas.push_back({name, std::move(delta)});
  }
  for (auto& [name, copy] : tables_) {
    if (copy.changed.empty()) continue;
    ASSIGN_OR_RETURN(SelectedRows delta, DeltaOf(copy));
    deltas.push_back({name, std::move(delta)});
  }
  return deltas;
}

void GeoTrainer::MakeAllStale() {
  for (auto& [name, copy] : dense_) {
    copy.base.reset();
    copy.changed = false;
  }
  for (auto& [name, copy] : tables_) {
    copy.fresh.clear();
    copy.bases.clear();
    copy.changed.clear();
  }
  steps_ = pushes_ = 0;
}

absl::StatusOr<SelectedRows> GeoTrainer::DeltaOf(TableCopy& copy) {
  ASSIGN_OR_RETURN(LoDTensor rows, copy.table->Lookup(copy.changed, false, no_threads_));
  for (size_t i = 0; i < copy.changed.size(); ++i) {
    const auto row = rows.span<float>().subspan(i * copy.options.width, copy.options.width);
    Subtract(row, &copy.bases[copy.fresh.at(copy.changed[i]).base_offset], share_, row.data());
  }
  return SelectedRows::Create(copy.changed, copy.options.height, std::move(rows));
}

absl::Status GeoTrainer::ReadCopies(const Reads& reads, const Scope& into) {
  for (const std::string& name : reads.parameters) {
    ASSIGN_OR_RETURN(LoDTensor value, dense_.at(name).parameter->Read(DType::kFloat32));
    into.Set(name, std::move(value));
  }
  for (const RowLookup& lookup : reads.rows) {
    ASSIGN_OR_RETURN(LoDTensor rows,
                     CopyOf(lookup.table)->Lookup(lookup.ids.span<int64_t>(), false, no_threads_));
    if (RowCount(lookup.ids.dims()) == lookup.ids.numel())
      RETURN_IF_ERROR(rows.SetLoD(lookup.ids.lod()));
    into.Set(lookup.output, std::move(rows));
  }
  return absl::OkStatus();
}

}  // namespace sluice
