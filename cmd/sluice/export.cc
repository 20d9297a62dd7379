#include "server/checkpoint/export.h"

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <set>

#include "client/call/client_state.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/listing.h"
#include "cmd/sluice/subcommand.h"
#include "core/resume_scope.h"
#include "core/tensor/shape.h"
#include "serde/files/safetensors_writer.h"
#include "serde/files/tensor_file.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using ExportedTensors = std::vector<StreamedTensor>;

std::string NameOfIds(const std::string& name) { return name + ".ids"; }

// Safetensors holds only plain tensors, so row ids and offsets become tensors of their own.
absl::Status AppendPlainTensors(const std::string& name, const Variable& variable,
                                ExportedTensors& tensors) {
  if (const auto* id = std::get_if<NcclId>(&variable)) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(id->bytes.data());
    tensors.push_back(
        StreamedTensor::Of(name, LoDTensor::FromVector<uint8_t>({bytes, bytes + sizeof *id})));
    return absl::OkStatus();
  }
  const auto* rows = std::get_if<SelectedRows>(&variable);
  const LoDTensor& values = rows != nullptr ? rows->value() : std::get<LoDTensor>(variable);
  tensors.push_back(StreamedTensor::Of(name, values));
  if (rows != nullptr) {
    ASSIGN_OR_RETURN(const LoDTensor ids, LoDTensor::Wrap(DType::kInt64, {RowCount(values.dims())},
                                                          rows->rows_buffer()));
    tensors.push_back(StreamedTensor::Of(NameOfIds(name), ids));
  }
  const LoD& lod = values.lod();
  for (size_t level = 0; level < lod.size(); ++level) {
    std::vector<int64_t> offsets(lod[level].begin(), lod[level].end());
    tensors.push_back(
        StreamedTensor::Of(Cat(name, ".lod", level), LoDTensor::FromVector(std::move(offsets))));
  }
  return absl::OkStatus();
}

void AppendSortedTable(const std::string& name, const checkpoint::SortedTable& table,
                       ExportedTensors& tensors) {
  tensors.push_back({name, DType::kFloat32, Dims{table.rows(), table.width()},
                     [table](const ByteSink& sink) { return table.ReadValues(sink); }});
  tensors.push_back({NameOfIds(name), DType::kInt64, Dims{table.rows()},
                     [table](const ByteSink& sink) { return table.ReadIds(sink); }});
}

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

absl::Status AppendScope(const Scope& scope, const std::string& prefix,
                         std::vector<NamedVariable>& variables) {
  for (const std::string& name : scope.Names()) {
    ASSIGN_OR_RETURN(Variable value, scope.FindLocal(name));
    variables.push_back({prefix + name, std::move(value)});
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

class ExportCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags.Add("FILE", &path_, "Gets the weights. A table is NAME [rows, width] and NAME.ids [rows]")
        .Required();
    flags.Add("--checkpoint-dir", &folder_, "Read this folder's newest checkpoint, not --servers");
    AddClientFlags(flags, &options_);
    flags.Add("--json", &json_, "Print what was written as JSON");
  }

  absl::Status Run(FlagSet& flags) override {
    RETURN_IF_ERROR(CheckFlags(flags));
    ASSIGN_OR_RETURN(const ExportedTensors tensors, folder_.empty() ? ReadServers() : ReadFolder());
    if (tensors.empty()) return NotFound("there are no variables to export");
    RETURN_IF_ERROR(WriteSafetensors(path_, tensors));
    std::vector<VariableInfo> written;
    written.reserve(tensors.size());
    for (const StreamedTensor& tensor : tensors) {
      written.push_back({tensor.name, VariableKind::kLoDTensor, tensor.dtype, tensor.dims});
    }
    if (path_ != "/dev/stdout") PrintVariables(written, json_);
    return absl::OkStatus();
  }

 private:
  absl::Status CheckFlags(const FlagSet& flags) const {
    if (flags.Given("--checkpoint-dir") ? flags.Given("--servers") || folder_.empty()
                                        : options_.servers.empty()) {
      return InvalidArgument("export reads from --checkpoint-dir or from --servers; give one");
    }
    if (std::filesystem::path(path_).has_extension() &&
        FormatOfPath(path_).value_or(FileFormat::kPaddle) != FileFormat::kSafetensors) {
      return InvalidArgument(path_, ": export writes safetensors; end the name in .safetensors");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<ExportedTensors> ReadFolder() const {
    ASSIGN_OR_RETURN(const CheckpointWeights weights, ReadCheckpointWeights(folder_, path_));
    std::cerr << "read checkpoint " << weights.name << '\n';
    ExportedTensors tensors;
    for (const auto& [name, value] : weights.variables) {
      if (name.starts_with(kResumeScope)) continue;
      if (const auto* table = std::get_if<checkpoint::SortedTable>(&value)) {
        AppendSortedTable(name, *table, tensors);
      } else {
        RETURN_IF_ERROR(AppendPlainTensors(name, std::get<Variable>(value), tensors));
      }
    }
    return tensors;
  }

  absl::StatusOr<ExportedTensors> ReadServers() const {
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    ASSIGN_OR_RETURN(std::vector<VariableInfo> listed, client.List());
    std::set<std::string> names;
    for (const VariableInfo& info : listed) {
      if (!info.name.starts_with(kResumeScope)) names.insert(info.name);
    }
    std::vector<NamedVariable> variables;
    ASSIGN_OR_RETURN(const std::vector<std::string> published, FindPublishedScopes(client, names));
    for (const std::string& scope : published) {
      const Scope received;
      RETURN_IF_ERROR(client.Follow(scope, 0, received).Wait());
      RETURN_IF_ERROR(AppendScope(received, scope + '/', variables));
    }
    for (const NamedVariable& variable : variables) names.erase(variable.name);
    std::erase_if(listed, [&](const VariableInfo& info) { return !names.contains(info.name); });
    const Scope received;
    RETURN_IF_ERROR(GetInBatches(client, std::move(listed), received));
    RETURN_IF_ERROR(AppendScope(received, "", variables));
    ExportedTensors tensors;
    for (const NamedVariable& variable : variables) {
      if (variable.name.starts_with(kResumeScope)) continue;
      RETURN_IF_ERROR(AppendPlainTensors(variable.name, variable.value, tensors));
    }
    return tensors;
  }

  ClientOptions options_;
  std::string path_;
  std::string folder_;
  bool json_ = false;
};

const Subcommand<ExportCommand> kExport("export", "Write a job's weights as safetensors");

}  // namespace
}  // namespace sluice
