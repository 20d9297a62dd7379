#include <iostream>
#include <nlohmann/json.hpp>

#include "client/status.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/subcommand.h"
#include "core/text.h"

namespace sluice {
namespace {

class CheckpointCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    options_.timeout = absl::Seconds(10);
    AddClientFlags(flags, &options_);
    flags.Add("--save-timeout", &save_timeout_, "How long the servers may take to write it");
    flags.Add("--full", &full_, "Write files that build on no earlier checkpoint");
    flags.Add("--json", &json_, "Print a JSON list, one entry for each server");
  }

  absl::Status Run(FlagSet&) override {
    RETURN_IF_ERROR(RequireServers(options_));
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    // Servers that hold nothing may only be the rendezvous of a ring. They must not save, because
    // the ring's rank 0 uses the folder.
    if (client.trainers() > 0) {
      ASSIGN_OR_RETURN(const std::vector<VariableInfo> variables, client.List());
      if (variables.empty()) return FailedPrecondition("the servers hold nothing to save");
    }
    RETURN_IF_ERROR(
        (full_ ? client.FullCheckpoint(save_timeout_) : client.Checkpoint(save_timeout_)).Wait());
    ASSIGN_OR_RETURN(const std::vector<v1::ServerStatus> statuses, FetchStatus(client));
    auto all = nlohmann::ordered_json::array();
    for (size_t i = 0; i < statuses.size(); ++i) {
      const v1::ServerStatus::Checkpoints& newest = statuses[i].checkpoints();
      const std::string server = AddressOfServer(client, i);
      // A server of a cluster has several partitions.
      const auto same = std::find_if(all.begin(), all.end(),
                                     [&](const auto& one) { return one["server"] == server; });
      if (same == all.end()) {
        all.push_back({{"server", server}, {"step", newest.step()}, {"bytes", newest.bytes()}});
      } else {
        (*same)["bytes"] = (*same)["bytes"].get<uint64_t>() + newest.bytes();
      }
    }
    for (const auto& one : json_ ? nlohmann::ordered_json::array() : all) {
      std::cout << one["server"].get<std::string>() << "  saved "
                << FormatBytes(one["bytes"].get<uint64_t>())
                << (client.trainers() > 0 ? Cat(" at step ", one["step"]) : "") << '\n';
    }
    if (json_) std::cout << all.dump(2) << '\n';
    return absl::OkStatus();
  }

 private:
  ClientOptions options_;
  absl::Duration save_timeout_ = absl::Minutes(10);
  bool full_ = false;
  bool json_ = false;
};

const Subcommand<CheckpointCommand> kCheckpoint("checkpoint", "Make the servers save, and wait");

}  // namespace
}  // namespace sluice
