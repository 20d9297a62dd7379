// sluice put and sluice get.
#include <algorithm>
#include <iostream>
#include <set>

#include "client/store/reads.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/listing.h"
#include "cmd/sluice/subcommand.h"
#include "core/text.h"
#include "serde/files/tensor_file.h"
#include "sluice/fluid_client.h"

namespace sluice {
namespace {

using Variables = std::vector<NamedVariable>;

class TransferCommand : public Command {
 protected:
  void DefineShared(FlagSet& flags, const char* file_help) {
    flags.Add("NAME", &name_, "A variable, or the scope of several. NAME/ is always a scope")
        .Required();
    flags.Add("FILE", &path_, file_help).Required();
    flags.Add("--json", &json_, "Print what was moved as JSON");
    flags.Add("--fluid", &fluid_, "Use Fluid's service, which Paddle's own servers speak too");
    AddClientFlags(flags, &options_);
  }

  bool names_a_scope() const { return name_.ends_with('/'); }
  // Ends in a slash, or is empty for the root, whose NAME is "/".
  std::string prefix() const { return name_ == "/" ? "" : names_a_scope() ? name_ : name_ + '/'; }

  absl::StatusOr<FluidClient> ConnectToFluid() const {
    if (options_.servers.size() != 1) return InvalidArgument("--fluid takes exactly one server");
    return FluidClient::Create({.server = options_.servers[0],
                                .timeout = options_.timeout,
                                .credentials = options_.credentials});
  }

  void Report(const Variables& variables) const {
    std::vector<VariableInfo> infos(variables.size());
    std::transform(variables.begin(), variables.end(), infos.begin(), InfoOf);
    if (path_ != "/dev/stdout") PrintVariables(infos, json_);
  }

  ClientOptions options_;
  std::string name_;
  std::string path_;
  bool json_ = false;
  bool fluid_ = false;
};

class PutCommand : public TransferCommand {
 public:
  void Define(FlagSet& flags) override {
    DefineShared(flags,
                 "A .npy, .npz, safetensors or Paddle file, or the folder or index of shards");
    flags.Add("--tensor", &tensor_, "Put only this tensor of the file, as `inspect` names it");
    flags.Add("--names", &names_, "Names for the file's tensors, in the order `inspect` lists");
  }

  absl::Status Run(FlagSet&) override {
    RETURN_IF_ERROR(RequireServers(options_));
    ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path_));
    std::vector<std::string> faults;
    ASSIGN_OR_RETURN(const Variables variables, Load(file, faults));
    if (fluid_) {
      ASSIGN_OR_RETURN(const FluidClient client, ConnectToFluid());
      for (const NamedVariable& one : variables) RETURN_IF_ERROR(client.Send(one.name, one.value));
    } else {
      ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
      RETURN_IF_ERROR(client.Put(variables).Wait());
      if (tensor_.empty() && variables[0].name != name_)
        RETURN_IF_ERROR(KeepMetadata(client, file));
    }
    Report(variables);
    if (faults.empty()) return absl::OkStatus();
    return InvalidArgument(path_, ": ", variables.size(), " stored and ", faults.size(),
                           " left out: ", faults[0],
                           faults.size() > 1 ? "; `sluice inspect` names the others" : "");
  }

 private:
  absl::Status KeepMetadata(Client& client, const TensorFile& file) const {
    const std::string name = prefix() + kMetadataVariable;
    if (const auto metadata = file.metadata()) return client.Put({{name, *metadata}}).Wait();
    const absl::Status deleted = client.Delete(name);
    return absl::IsNotFound(deleted) ? absl::OkStatus() : deleted;
  }

  // Adds to `faults` for each tensor that it leaves out.
  absl::StatusOr<Variables> Load(const TensorFile& file, std::vector<std::string>& faults) const {
    const std::vector<TensorRecord>& records = file.records();
    if (!names_.empty() && (names_.size() != records.size() ||
                            std::set(names_.begin(), names_.end()).size() != names_.size())) {
      return InvalidArgument("--names needs ", records.size(), " different names for ", path_);
    }
    Variables variables;
    for (size_t i = 0; i < records.size(); ++i) {
      const std::string& key = names_.empty() ? records[i].name : names_[i];
      if (!tensor_.empty() && key != tensor_) continue;
      if (!records[i].fault.ok()) {
        faults.emplace_back(records[i].fault.message());
        continue;
      }
      absl::StatusOr<Variable> value = file.View(records[i]);
      RETURN_IF_ERROR(Annotate(value.status(), path_));
      variables.push_back({prefix() + key, *std::move(value)});
    }
    if (variables.empty() && !faults.empty()) return InvalidArgument(path_, ": ", faults[0]);
    if (variables.empty()) {
      return NotFound(path_, " has no tensor", tensor_.empty() ? "" : " " + Quote(tensor_));
    }
    if (variables.size() == 1 && faults.empty() && !names_a_scope()) variables[0].name = name_;
    return variables;
  }

  std::string tensor_;
  std::vector<std::string> names_;
};

class GetCommand : public TransferCommand {
 public:
  void Define(FlagSet& flags) override {
    DefineShared(flags, "Ends in .npy or .safetensors. Any other name gets Paddle's format");
    flags.Choice("--format", &format_,
                 {{"auto", std::nullopt},
                  {"npy", FileFormat::kNpy},
                  {"safetensors", FileFormat::kSafetensors},
                  {"paddle", FileFormat::kPaddle}},
                 "The file's format, whatever its name");
    flags.Add("--min-version", &min_version_,
              "Wait until the variable has this version. 1 waits for it to exist");
    flags.Add("--published", &published_,
              "NAME is a published scope: save one whole version of it");
    flags.Add("--drop-lod", &drop_lod_, "Leave out sequence offsets, which only Paddle files hold");
  }

  absl::Status Run(FlagSet&) override {
    RETURN_IF_ERROR(RequireServers(options_));
    if (!format_.has_value()) {
      ASSIGN_OR_RETURN(format_, FormatOfPath(path_));
    }
    if (fluid_ && (min_version_ > 0 || published_)) {
      return InvalidArgument("--fluid works with neither --min-version nor --published");
    }
    if (min_version_ > 0 && names_a_scope() && !published_) {
      return InvalidArgument("--min-version works on one variable, or with --published");
    }
    ASSIGN_OR_RETURN(Variables variables, fluid_ ? FetchFromFluid() : Fetch());
    for (NamedVariable& variable : variables) RETURN_IF_ERROR(SettleLoD(variable));
    RETURN_IF_ERROR(WriteTensorFile(path_, variables, format_));
    std::erase_if(variables,
                  [](const NamedVariable& one) { return one.name == kMetadataVariable; });
    Report(variables);
    return absl::OkStatus();
  }

 private:
  absl::StatusOr<Variables> FetchFromFluid() const {
    ASSIGN_OR_RETURN(const FluidClient client, ConnectToFluid());
    ASSIGN_OR_RETURN(Variable value, client.GetNoBarrier(name_));
    return Variables{{name_, std::move(value)}};
  }

  absl::StatusOr<Variables> Fetch() const {
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    if (published_) return FetchPublished(client);
    const Scope local;
    absl::Status single = NotFound("nothing is in scope ", Quote(name_));
    if (!names_a_scope()) single = client.Get({name_}, local, {.min_version = min_version_}).Wait();
    if (absl::IsNotFound(single)) return FetchScope(client, single);
    RETURN_IF_ERROR(single);
    ASSIGN_OR_RETURN(Variable value, local.Find(name_));
    return Variables{{name_, std::move(value)}};
  }

  absl::StatusOr<Variables> FetchPublished(Client& client) const {
    const std::string scope = names_a_scope() ? name_.substr(0, name_.size() - 1) : name_;
    const Scope local;
    uint64_t have = 0;
    do {
      const Pending next = client.Follow(scope, have, local);
      RETURN_IF_ERROR(next.Wait());
      have = next.version(scope);
    } while (have < min_version_);
    return Collect(local, local.Names(), "");
  }

  // Sorted by name, as Paddle's combined files are. Names count from the scope.
  absl::StatusOr<Variables> FetchScope(Client& client, const absl::Status& if_empty) const {
    const std::string scope = prefix();
    ASSIGN_OR_RETURN(const std::vector<VariableInfo> listed,
                     ListWithMetadata(client, scope.substr(0, scope.rfind('/'))));
    std::vector<std::string> paths;
    for (const VariableInfo& info : listed) {
      if (!IsMetadataName(info.name)) paths.push_back(info.name);
    }
    if (paths.empty()) return if_empty;
    const std::string metadata = scope + kMetadataVariable;
    if (format_ == FileFormat::kSafetensors &&
        std::ranges::count(listed, metadata, &VariableInfo::name) > 0)
      paths.push_back(metadata);
    const Scope local;
    const absl::Status status = client.Get(paths, local).Wait();
    if (absl::IsNotFound(status)) {
      return NotFound(status.message(), "; for a published scope, give --published");
    }
    RETURN_IF_ERROR(status);
    return Collect(local, paths, scope);
  }

  static absl::StatusOr<Variables> Collect(const Scope& local,
                                           const std::vector<std::string>& paths,
                                           const std::string& scope) {
    Variables variables;
    for (const std::string& path : paths) {
      ASSIGN_OR_RETURN(Variable value, local.Find(path));
      variables.push_back({path.substr(scope.size()), std::move(value)});
    }
    return variables;
  }

  absl::Status SettleLoD(NamedVariable& variable) const {
    auto* tensor = std::get_if<LoDTensor>(&variable.value);
    if (tensor == nullptr || tensor->lod().empty()) return absl::OkStatus();
    if (drop_lod_) return tensor->SetLoD({});
    if (format_ == FileFormat::kPaddle) return absl::OkStatus();
    return InvalidArgument(Quote(variable.name), " has LoD, which ", NameOf(*format_),
                           " cannot hold; give --drop-lod, or write a .pdtensor file");
  }

  std::optional<FileFormat> format_;
  uint64_t min_version_ = 0;
  bool published_ = false;
  bool drop_lod_ = false;
};

const Subcommand<PutCommand> kPut("put", "Store the tensors of a file on the servers");
const Subcommand<GetCommand> kGet("get", "Save a variable or a scope to a file");

}  // namespace
}  // namespace sluice
