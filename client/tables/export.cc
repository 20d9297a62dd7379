// Client::ExportWeights.

#include <algorithm>
#include <set>

#include "client/call/client_state.h"
#include "client/store/reads.h"
#include "client/tables/exported.h"
#include "core/resume_scope.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "serde/files/name_filter.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

// Tables of this much in all are read whole, with the dense parameters and so from the same step.
constexpr uint64_t kBytesOfWholeTables = 32 * kMiB;

// Gets `wanted` in as few calls as the limit on one call allows. One call reads its parameters from
// one synchronous step, so the parameters come first and share as few calls as they can.
absl::Status GetInBatches(Client& client, std::vector<VariableInfo> wanted, const Scope& into) {
  std::stable_partition(wanted.begin(), wanted.end(),
                        [](const VariableInfo& info) { return info.trainable; });
  for (auto next = wanted.begin(); next != wanted.end();) {
    std::vector<std::string> names;
    for (; next != wanted.end() && std::ssize(names) < kMaxValuesPerCall; ++next) {
      names.push_back(std::move(next->name));
    }
    RETURN_IF_ERROR(client.Get(std::move(names), into).Wait());
  }
  return absl::OkStatus();
}

absl::Status AddScope(const Scope& scope, const std::string& prefix, Weights& weights) {
  for (const std::string& name : scope.Names()) {
    ASSIGN_OR_RETURN(weights[prefix + name], scope.FindLocal(name));
  }
  return absl::OkStatus();
}

// Returns the scopes above `paths` that hold a published version.
absl::StatusOr<std::vector<std::string>> FindPublishedScopes(Client& client,
                                                             const std::set<std::string>& paths) {
  std::set<std::string> scopes;
  for (const std::string& path : paths) {
    for (size_t end = 0; (end = path.find('/', end + 1)) != std::string::npos;) {
      scopes.insert(path.substr(0, end));
    }
  }
  internal::ClientState& state = internal::ClientState::Of(client);
  std::vector<Exchange> questions;
  for (const std::string& scope : scopes) {
    questions.push_back({state.map.HomeOf(scope)});
    questions.back().request.mutable_follow()->set_scope(scope);
  }
  ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                   RunRound(state, "export", state.options.timeout, std::move(questions)));
  std::vector<std::string> published;
  auto answer = answers.begin();
  for (const std::string& scope : scopes) {
    if ((answer++)->response.placements_size() > 0) published.push_back(scope);
  }
  return published;
}

// Removes the tables beyond that many bytes from `wanted`, and returns them.
std::vector<VariableInfo> TakeLargeTables(std::vector<VariableInfo>& wanted, uint64_t room) {
  std::vector<VariableInfo> large;
  std::vector<VariableInfo> rest;

  for (VariableInfo& info : wanted) {
    const bool is_table = info.trainable && info.kind == VariableKind::kSelectedRows;
    const uint64_t bytes =
        is_table ? RowCount(info.dims) * (sizeof(int64_t) + RowWidth(info.dims) * sizeof(float))
                 : 0;
    const bool fits = !is_table || bytes < room;
    if (fits) room -= bytes;
    (fits ? rest : large).push_back(std::move(info));
  }
  wanted = std::move(rest);
  return large;
}

absl::StatusOr<SortedRows> ScanAndSort(Client& client, const VariableInfo& table,
                                       RowSorter& sorter) {
  const int64_t width = RowWidth(table.dims);
  sorter.Begin(width, /*height=*/0);
  for (ScanCursor cursor; !cursor.done();) {
    ASSIGN_OR_RETURN(const SelectedRows rows, client.ScanRows(table.name, cursor));
    if (rows.value().dtype() != DType::kFloat32 || RowWidth(rows.value().dims()) != width) {
      return Aborted(Quote(table.name), " was replaced during the export");
    }
    RETURN_IF_ERROR(sorter.Add(rows.rows(), rows.value().span<const float>().data(), width));
  }
  return sorter.Finish();
}

}  // namespace

absl::StatusOr<std::vector<VariableInfo>> WriteExport(const std::string& path, Weights weights) {
  std::erase_if(weights, [](const auto& named) { return named.first.starts_with(kResumeScope); });
  ASSIGN_OR_RETURN(const std::vector<StreamedTensor> tensors, WriteWeights(path, weights));
  return InfosOf(tensors);
}

std::vector<VariableInfo> InfosOf(const std::vector<StreamedTensor>& tensors) {
  std::vector<VariableInfo> written;
  written.reserve(tensors.size());
  for (const StreamedTensor& tensor : tensors) {
    written.push_back({tensor.name, VariableKind::kLoDTensor, tensor.dtype, tensor.dims});
  }
  return written;
}

absl::StatusOr<Weights> ReadWeights(Client& client, const std::string& output,
                                    const std::vector<std::string>& names, bool for_torch) {
  const internal::ClientState& state = internal::ClientState::Of(client);
  ASSIGN_OR_RETURN(std::vector<VariableInfo> wanted, ListWithMetadata(client, ""));
  NameFilter filter(names);
  std::erase_if(wanted, [&](const VariableInfo& info) {
    return (info.name.starts_with(kResumeScope) && !for_torch) || !filter.Takes(info.name);
  });
  RETURN_IF_ERROR(filter.CheckAllFound());
  std::set<std::string> paths;
  for (const VariableInfo& info : wanted) paths.insert(info.name);

  Weights weights;
  ASSIGN_OR_RETURN(const std::vector<std::string> published, FindPublishedScopes(client, paths));
  for (const std::string& scope : published) {
    const Scope received;
    RETURN_IF_ERROR(client.Follow(scope, 0, received).Wait());
    RETURN_IF_ERROR(AddScope(received, scope + '/', weights));
  }
  std::erase_if(weights, [&](const auto& named) { return !filter.Takes(named.first); });
  std::erase_if(wanted, [&](const VariableInfo& info) { return weights.contains(info.name); });

  std::vector<VariableInfo> scanned;
  if (state.AllServersHave(kEdits))
    scanned = TakeLargeTables(wanted, for_torch ? 0 : kBytesOfWholeTables);
  const Scope received;
  absl::Status status = GetInBatches(client, wanted, received);
  // A server that is too full for a copy of a table can still be scanned.
  if (absl::IsResourceExhausted(status) && state.AllServersHave(kEdits)) {
    std::ranges::move(TakeLargeTables(wanted, 0), std::back_inserter(scanned));
    status = GetInBatches(client, wanted, received);
  }
  RETURN_IF_ERROR(status);
  RETURN_IF_ERROR(AddScope(received, "", weights));
  RowSorter sorter(output);
  for (const VariableInfo& table : scanned) {
    ASSIGN_OR_RETURN(weights[table.name], ScanAndSort(client, table, sorter));
  }
  return weights;
}

absl::StatusOr<std::vector<VariableInfo>> Client::ExportWeights(
    const std::string& path, const std::vector<std::string>& names) {
  RETURN_IF_ERROR(CheckWeightsPath(path));
  ASSIGN_OR_RETURN(Weights weights, ReadWeights(*this, path, names, /*for_torch=*/false));
  return WriteExport(path, std::move(weights));
}

}  // namespace sluice
