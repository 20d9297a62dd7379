// sluice ls and sluice inspect.
#include "cmd/sluice/listing.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/subcommand.h"
#include "core/control_characters.h"
#include "core/text.h"
#include "serde/files/tensor_file.h"

namespace sluice {
namespace {

void PrintVariablesAsJson(const std::vector<VariableInfo>& variables) {
  auto list = nlohmann::ordered_json::array();
  for (const VariableInfo& variable : variables) {
    nlohmann::ordered_json entry = {{"name", variable.name},
                                    {"kind", NameOf(variable.kind)},
                                    {"dtype", NameOf(variable.dtype)},
                                    {"dims", variable.dims}};
    if (variable.version != 0) {
      entry["version"] = variable.version;
      entry["trainable"] = variable.trainable;
    }
    list.push_back(std::move(entry));
  }
  std::cout << list.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
}

void PrintVariablesAsTable(const std::vector<VariableInfo>& variables) {
  using Row = std::array<std::string, 5>;
  if (variables.empty()) return;
  std::vector<Row> rows = {
      {"NAME", "KIND", "DTYPE", "DIMS", variables[0].version != 0 ? "VERSION" : ""}};
  for (const VariableInfo& variable : variables) {
    // A file's names may hold anything, terminal escapes included.
    const bool plain = !HasControlCharacter(variable.name);
    rows.push_back({plain ? variable.name : Quote(variable.name), Cat(NameOf(variable.kind)),
                    Cat(NameOf(variable.dtype)), FormatDims(variable.dims),
                    variable.version == 0
                        ? ""
                        : Cat(variable.version, variable.trainable ? " (trainable)" : "")});
  }
  std::array<size_t, 5> widths{};
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i)
      line += Cat(std::left, std::setw(widths[i] + 2), row[i]);
    std::cout << line.substr(0, line.find_last_not_of(' ') + 1) << '\n';
  }
}

class LsCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    options_.timeout = absl::Seconds(10);
    flags.Add("SCOPE", &scope_, "List only this scope and those below it");
    flags.Add("--json", &json_, "Print JSON");
    AddClientFlags(flags, &options_);
  }

  absl::Status Run(FlagSet&) override {
    RETURN_IF_ERROR(RequireServers(options_));
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    if (scope_.ends_with('/')) scope_.pop_back();
    ASSIGN_OR_RETURN(const std::vector<VariableInfo> variables, client.List(scope_));
    PrintVariables(variables, json_);
    return absl::OkStatus();
  }

 private:
  ClientOptions options_;
  std::string scope_;
  bool json_ = false;
};

class InspectCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags.Add("FILE", &path_, "A .npy, safetensors or Paddle file").Required();
    flags.Add("--json", &json_, "Print JSON");
  }

  absl::Status Run(FlagSet&) override {
    ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path_));
    std::vector<VariableInfo> variables;
    for (const TensorRecord& record : file.records()) {
      variables.push_back({record.name, record.kind, record.dtype, record.dims});
    }
    PrintVariables(variables, json_);
    return absl::OkStatus();
  }

 private:
  std::string path_;
  bool json_ = false;
};

const Subcommand<LsCommand> kLs("ls", "List the variables on the servers");
const Subcommand<InspectCommand> kInspect("inspect", "List the tensors in a file");

}  // namespace

VariableInfo InfoOf(const NamedVariable& variable) {
  VariableInfo info{variable.name, KindOf(variable.value), DType::kUInt8, {sizeof(NcclId)}};
  const auto* sparse = std::get_if<SelectedRows>(&variable.value);
  const auto* tensor =
      sparse != nullptr ? &sparse->value() : std::get_if<LoDTensor>(&variable.value);
  if (tensor != nullptr) {
    info.dtype = tensor->dtype();
    info.dims = tensor->dims();
  }
  return info;
}

void PrintVariables(const std::vector<VariableInfo>& variables, bool json) {
  json ? PrintVariablesAsJson(variables) : PrintVariablesAsTable(variables);
}

}  // namespace sluice
