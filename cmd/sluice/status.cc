#include "client/status.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/subcommand.h"
#include "core/text.h"

namespace sluice {
namespace {

std::string ModeWord(const v1::ServerStatus& status) {
  if (status.trainers().empty()) return "store";
  const std::string name = v1::Mode_Name(status.mode());
  return absl::AsciiStrToLower(name.substr(name.find('_') + 1));
}

std::string StateWord(const v1::ServerStatus::Trainer& trainer) {
  return absl::AsciiStrToLower(v1::ServerStatus::Trainer::State_Name(trainer.state()));
}

void PrintStatus(const std::string& server, const v1::ServerStatus& status) {
  std::cout << server << "  " << ModeWord(status);
  if (!status.trainers().empty()) std::cout << ", step " << status.step();
  std::cout << ", " << FormatBytes(status.memory_bytes()) << " of "
            << FormatBytes(status.memory_limit_bytes()) << '\n';
  if (!status.failure().empty()) std::cout << "  failed: " << status.failure() << '\n';
  for (const v1::ServerStatus::Trainer& trainer : status.trainers()) {
    std::cout << "  trainer " << trainer.rank() << "  " << StateWord(trainer);
    if (trainer.state() != v1::ServerStatus::Trainer::ABSENT) {
      std::cout << ", " << trainer.steps() << " steps, heard "
                << FormatSeconds(absl::Milliseconds(trainer.silent_ms())) << " ago, waited "
                << FormatSeconds(absl::Milliseconds(trainer.waited_ms()));
    }
    std::cout << (trainer.holding_up() ? "  <- holding up the step\n" : "\n");
  }
}

nlohmann::ordered_json StatusJson(const std::string& server, const v1::ServerStatus& status) {
  auto trainers = nlohmann::ordered_json::array();
  for (const v1::ServerStatus::Trainer& trainer : status.trainers()) {
    trainers.push_back({{"rank", trainer.rank()},
                        {"state", StateWord(trainer)},
                        {"steps", trainer.steps()},
                        {"silent_seconds", trainer.silent_ms() / 1e3},
                        {"waited_seconds", trainer.waited_ms() / 1e3},
                        {"holding_up", trainer.holding_up()}});
  }
  return {{"server", server},
          {"mode", ModeWord(status)},
          {"step", status.step()},
          {"failure", status.failure()},
          {"memory_bytes", status.memory_bytes()},
          {"memory_limit_bytes", status.memory_limit_bytes()},
          {"trainers", trainers}};
}

class StatusCommand : public Command {
 public:
  void Define(FlagSet& flags) override {
    options_.timeout = absl::Seconds(10);
    AddClientFlags(flags, &options_);
    flags.Add("--json", &json_, "Print a JSON list, one entry for each server");
  }

  absl::Status Run(FlagSet&) override {
    RETURN_IF_ERROR(RequireServers(options_));
    ASSIGN_OR_RETURN(Client client, Client::Connect(options_));
    ASSIGN_OR_RETURN(const std::vector<v1::ServerStatus> statuses, FetchStatus(client));
    auto all = nlohmann::ordered_json::array();
    for (size_t i = 0; i < statuses.size(); ++i) {
      json_ ? all.push_back(StatusJson(options_.servers[i], statuses[i]))
            : PrintStatus(options_.servers[i], statuses[i]);
    }
    if (json_) std::cout << all.dump(2) << '\n';
    return absl::OkStatus();
  }

 private:
  ClientOptions options_;
  bool json_ = false;
};

const Subcommand<StatusCommand> kStatus("status", "Show the servers, and who holds up the step");

}  // namespace
}  // namespace sluice
