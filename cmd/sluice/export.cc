#include "server/checkpoint/export.h"

#include <filesystem>
#include <iostream>
#include <set>

#include "client/call/client_state.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/listing.h"
#include "cmd/sluice/subcommand.h"
#include "core/resume_scope.h"
#include "core/tensor/shape.h"
#include "serde/files/tensor_file.h"

namespace sluice {
namespace {

// Safetensors holds only plain tensors, so row ids and offsets become tensors of their own.
absl::Status AppendPlainTensors(const NamedVariable& variable, std::vector<NamedVariable>& plain) {
  if (const auto* id = std::get_if<NcclId>(&variable.value)) {
    const auto* bytes = reinterpret_cast<const uint8_t*>(id->bytes.data());
    plain.push_back({variable.name, LoDTensor::FromVector<uint8_t>({bytes, bytes + sizeof *id})});
    return absl::OkStatus();
  }
  const auto* rows = std::get_if<SelectedRows>(&variable.value);
  LoDTensor values = rows != nullptr ? rows->value() : std::get<LoDTensor>(variable.value);
  const LoD lod = values.lod();
  RETURN_IF_ERROR(values.SetLoD({}));
  plain.push_back({variable.name, values});
  if (rows != nullptr) {
    ASSIGN_OR_RETURN(const LoDTensor ids, LoDTensor::Wrap(DType::kInt64, {RowCount(values.dims())},
                                                          rows->rows_buffer()));
    plain.push_back({variable.name + ".ids", ids});
  }
  for (size_t level = 0; level < lod.size(); ++level) {
    std::vector<int64_t> offsets(lod[level].begin(), lod[level].end());
    plain.push_back({Cat(variable.name, ".lod", level), LoDTensor::FromVector(std::move(offsets))});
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
    ASSIGN_OR_RETURN(const auto variables, folder_.empty() ? ReadServers() : ReadFolder());
    std::vector<NamedVariable> plain;
    for (const NamedVariable& variable : variables) {
      if (!variable.name.starts_with(kResumeScope)) {
        RETURN_IF_ERROR(AppendPlainTensors(variable, plain));
      }
    }
    if (plain.empty()) return NotFound("there are no variables to export");
    RETURN_IF_ERROR(WriteTensorFile(path_, plain, FileFormat::kSafetensors));
    std::vector<VariableInfo> written(plain.size());
    std::transform(plain.begin(), plain.end(), written.begin(), InfoOf);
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

  absl::StatusOr<std::vector<NamedVariable>> ReadFolder() const {
    ASSIGN_OR_RETURN(CheckpointValues checkpoint, ReadCheckpointValues(folder_));
    std::cerr << "read checkpoint " << checkpoint.name << '\n';
    return std::move(checkpoint.variables);
  }

  absl::StatusOr<std::vector<NamedVariable>> ReadServers() const {
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    ASSIGN_OR_RETURN(const std::vector<VariableInfo> listed, client.List());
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
    const Scope received;
    RETURN_IF_ERROR(client.Get({names.begin(), names.end()}, received).Wait());
    RETURN_IF_ERROR(AppendScope(received, "", variables));
    return variables;
  }

  ClientOptions options_;
  std::string path_;
  std::string folder_;
  bool json_ = false;
};

const Subcommand<ExportCommand> kExport("export", "Write a job's weights as safetensors");

}  // namespace
}  // namespace sluice
