// sluice ls, and how commands print variables.
#include "cmd/sluice/listing.h"

#include <algorithm>
#include <array>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>

#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/subcommand.h"
#include "core/control_characters.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice {
namespace {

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

const Subcommand<LsCommand> kLs("ls", "List the variables on the servers");

}  // namespace

VariableInfo InfoOf(const NamedVariable& variable) {
  VariableInfo info{variable.name, KindOf(variable.value), DType::kUInt8, {sizeof(NcclId)}};
  if (const LoDTensor* tensor = ElementsOf(variable.value)) {
    info.dtype = tensor->dtype();
    info.dims = tensor->dims();
  }
  return info;
}

nlohmann::ordered_json JsonOf(const VariableInfo& variable) {
  nlohmann::ordered_json entry = {{"name", variable.name},
                                  {"kind", NameOf(variable.kind)},
                                  {"dtype", NameOf(variable.dtype)},
                                  {"dims", variable.dims}};
  if (variable.version != 0) entry["version"] = variable.version;
  if (variable.version != 0 || variable.trainable) entry["trainable"] = variable.trainable;
  return entry;
}

void PrintJsonLine(const nlohmann::ordered_json& json) {
  std::cout << json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) << '\n';
}

void PrintVariableTable(const std::vector<VariableInfo>& variables, const std::string& heading,
                        absl::FunctionRef<std::string(const VariableInfo&)> last_column) {
  using Row = std::array<std::string, 5>;
  if (variables.empty()) return;
  std::vector<Row> rows = {{"NAME", "KIND", "DTYPE", "DIMS", heading}};
  for (const VariableInfo& variable : variables) {
    // A file's names may hold anything, terminal escapes included.
    const bool plain = !HasControlCharacter(variable.name);
    rows.push_back({plain ? variable.name : Quote(variable.name), Cat(NameOf(variable.kind)),
                    Cat(NameOf(variable.dtype)), FormatDims(variable.dims), last_column(variable)});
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

void PrintVariables(const std::vector<VariableInfo>& variables, bool json) {
  if (json) {
    auto list = nlohmann::ordered_json::array();
    for (const VariableInfo& variable : variables) list.push_back(JsonOf(variable));
    return PrintJsonLine(list);
  }
  const bool versioned = !variables.empty() && variables[0].version != 0;
  PrintVariableTable(variables, versioned ? "VERSION" : "", [&](const VariableInfo& variable) {
    return (versioned ? Cat(variable.version, ' ') : "") +
           (variable.trainable ? "(trainable)" : "");
  });
}

}  // namespace sluice
