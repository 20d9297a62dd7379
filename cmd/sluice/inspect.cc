#include <iostream>

#include "cmd/sluice/listing.h"
#include "cmd/sluice/subcommand.h"
#include "core/text.h"
#include "params/gradient.h"
#include "serde/files/tensor_file.h"
#include "server/checkpoint/summary.h"

namespace sluice {
namespace {

std::vector<VariableInfo> VariablesIn(const CheckpointSummary& summary) {
  std::vector<VariableInfo> variables;
  variables.reserve(summary.variables.size());
  for (const auto& [name, item] : summary.variables) {
    variables.push_back({name, item.kind, item.dtype, item.dims, 0, item.trainable});
  }
  return variables;
}

std::string OptimizerIn(const CheckpointSummary& summary, const VariableInfo& variable) {
  const std::optional<Optimizer>& optimizer = summary.variables.at(variable.name).optimizer;
  return optimizer ? Describe(*optimizer) : variable.trainable ? "none yet" : "";
}

void PrintCheckpointAsJson(const CheckpointSummary& summary) {
  using Json = nlohmann::ordered_json;
  Json all = {{"step", summary.step},
              {"servers", summary.servers},
              {"files", Json::array()},
              {"trainers", Json::array()},
              {"variables", Json::array()}};
  for (const CheckpointSummary::File& file : summary.files) {
    all["files"].push_back({{"name", file.name},
                            {"format", file.format},
                            {"bytes", file.bytes},
                            {"bases", file.bases}});
  }
  for (const auto& [rank, trainer] : summary.trainers) {
    all["trainers"].push_back(
        {{"rank", rank}, {"steps", trainer.steps}, {"finished", trainer.finished}});
  }
  for (const VariableInfo& variable : VariablesIn(summary)) {
    Json& entry = all["variables"].emplace_back(JsonOf(variable));
    if (const auto& optimizer = summary.variables.at(variable.name).optimizer)
      entry["optimizer"] = Describe(*optimizer);
  }
  PrintJsonLine(all);
}

void PrintCheckpoint(const CheckpointSummary& summary) {
  std::cout << "checkpoint of step " << summary.step << " on " << summary.servers
            << (summary.servers == 1 ? " server\n" : " servers\n");
  for (const CheckpointSummary::File& file : summary.files) {
    std::cout << file.name << ": format " << file.format << ", " << FormatBytes(file.bytes);
    if (file.bases.empty()) {
      std::cout << ", full\n";
    } else {
      std::cout << ", change " << file.bases.size() << " after " << Quote(file.bases.back())
                << '\n';
    }
  }
  for (const auto& [rank, trainer] : summary.trainers) {
    std::cout << "trainer " << rank << ": " << trainer.steps << " steps"
              << (trainer.finished ? ", finished\n" : "\n");
  }
  std::cout << '\n';
  PrintVariableTable(VariablesIn(summary), "OPTIMIZER",
                     [&](const VariableInfo& variable) { return OptimizerIn(summary, variable); });
}

class InspectCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags
        .Add("FILE", &path_,
             "A tensor file or a checkpoint's file, or a folder of shards or of checkpoints")
        .Required();
    flags.Add("--json", &json_, "Print JSON");
  }

  absl::Status Run(FlagSet&) override {
    if (IsCheckpointPath(path_)) {
      const absl::StatusOr<CheckpointSummary> summary = SummarizeCheckpoint(path_);
      if (summary.ok()) json_ ? PrintCheckpointAsJson(*summary) : PrintCheckpoint(*summary);
      if (summary.ok() || !FindModelIn(path_)) return summary.status();
    }
    ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path_));
    std::vector<VariableInfo> variables;
    for (const TensorRecord& record : file.records()) {
      if (record.fault.ok()) {
        variables.push_back({record.name, record.kind, record.dtype, record.dims});
      } else {
        std::cerr << path_ << ": " << record.fault.message() << '\n';
      }
    }
    PrintVariables(variables, json_);
    return absl::OkStatus();
  }

 private:
  std::string path_;
  bool json_ = false;
};

const Subcommand<InspectCommand> kInspect("inspect", "Describe a tensor file or a checkpoint");

}  // namespace
}  // namespace sluice
