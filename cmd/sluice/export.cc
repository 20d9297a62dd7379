// sluice export and sluice import.
#include "server/checkpoint/export.h"

#include <iostream>

#include "client/tables/torch_export.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/listing.h"
#include "cmd/sluice/subcommand.h"
#include "core/file.h"

namespace sluice {
namespace {

constexpr char kNamesHelp[] = "Only these variables, and those in these scopes";

class ExportCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags.Add("FILE", &path_, "Gets the weights. A table is NAME [rows, width] and NAME.ids [rows]")
        .Required();
    flags.Add("--checkpoint-dir", &folder_, "Read this folder's newest checkpoint, not --servers");
    flags.Add("--names", &names_, kNamesHelp);
    flags.Add("--torch", &torch_,
              "Write the state_dict of the model that sluice.torch has trained");
    flags.Add("--model", &model_, "With --torch: which of several models, from 1").AtLeast(1);
    AddClientFlags(flags, &options_);
    flags.Add("--json", &json_, "Print what was written as JSON");
  }

  absl::Status Run(FlagSet& flags) override {
    if (flags.Given("--checkpoint-dir") ? flags.Given("--servers") || folder_.empty()
                                        : options_.servers.empty()) {
      return InvalidArgument("export reads from --checkpoint-dir or from --servers; give one");
    }
    RETURN_IF_ERROR(RefuseEmptyNames(flags, names_));
    RETURN_IF_ERROR(CheckWeightsPath(path_));
    if (torch_ ? !names_.empty() : model_.has_value()) {
      return InvalidArgument(
          "--torch writes a whole model, which --model chooses and --names cannot");
    }
    ASSIGN_OR_RETURN(Weights weights, folder_.empty() ? FromServers() : FromFolder());
    ASSIGN_OR_RETURN(
        const std::vector<VariableInfo> written,
        torch_ ? WriteTorchExport(path_, weights, model_) : WriteExport(path_, std::move(weights)));
    if (path_ != "/dev/stdout") PrintVariables(written, json_);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Weights> FromFolder() const {
    // Every server's file stays open, with all its bases.
    RaiseLimitOnFiles();
    ASSIGN_OR_RETURN(CheckpointWeights weights, ReadCheckpointWeights(folder_, path_, names_));
    std::cerr << "read checkpoint " << weights.name << '\n';
    return std::move(weights.variables);
  }

  absl::StatusOr<Weights> FromServers() const {
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    return ReadWeights(client, path_, names_, torch_);
  }

  ClientOptions options_;
  std::string path_;
  std::string folder_;
  bool torch_ = false;
  std::optional<int> model_;
  std::vector<std::string> names_;
  bool json_ = false;
};

class ImportCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags
        .Add("FILE", &path_,
             "A safetensors or .npz file, such as one from `sluice export`, or a folder of shards")
        .Required();
    flags.Add("--names", &names_, kNamesHelp);
    AddClientFlags(flags, &options_);
    flags.Add("--json", &json_, "Print what was imported as JSON");
  }

  absl::Status Run(FlagSet& flags) override {
    RETURN_IF_ERROR(RefuseEmptyNames(flags, names_));
    RETURN_IF_ERROR(RequireServers(options_));
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    ASSIGN_OR_RETURN(const std::vector<VariableInfo> imported, client.ImportWeights(path_, names_));
    PrintVariables(imported, json_);
    return absl::OkStatus();
  }

 private:
  ClientOptions options_;
  std::string path_;
  std::vector<std::string> names_;
  bool json_ = false;
};

const Subcommand<ExportCommand> kExport("export", "Write a job's weights as safetensors");
const Subcommand<ImportCommand> kImport("import", "Load exported weights, for a job to train on");

}  // namespace
}  // namespace sluice
