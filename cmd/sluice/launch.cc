#include <unistd.h>

#include <array>
#include <filesystem>

#include "absl/strings/escaping.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/launch_job.h"
#include "cmd/sluice/subcommand.h"

namespace sluice::launch {
namespace {

struct ServerFlag {
  const char* name;
  const char* type;
  const char* help;
  // Where trainers find the value. A flag with none needs servers.
  const char* variable = nullptr;
};

// The servers check these values themselves.
constexpr auto kServerFlags = std::to_array<ServerFlag>({
    {"--checkpoint-dir", "DIR", "Where Fluid's CheckpointNotify may write",
     "SLUICE_CHECKPOINT_DIR"},
    {"--config", "FILE", "The servers' TOML file"},
    {"--staleness", "N", "How many steps a trainer may lead by, with --mode ssp"},
    {"--geo-steps", "N", "Local steps between exchanges, with --mode geo"},
    {"--step-timeout", "TIME", "How long a step waits for a live trainer"},
    {"--heartbeat-timeout", "TIME", "How long a silent trainer counts as alive"},
    {"--max-memory", "SIZE", "The memory that each server may use"},
});

// An outer launcher's settings, which would contradict this job's.
constexpr std::array kForeignVariables = {
    "SLUICE_TOKEN_FILE",        "SLUICE_COORDINATOR",      "SLUICE_MODE",
    "PADDLE_TRAINER_ID",        "PADDLE_TRAINERS_NUM",     "PADDLE_PSERVERS_IP_PORT_LIST",
    "PADDLE_TRAINER_ENDPOINTS", "PADDLE_CURRENT_ENDPOINT", "TRAINING_ROLE"};

absl::StatusOr<std::string> RandomHex(size_t bytes) {
  std::string random(bytes, '\0');
  if (getentropy(random.data(), bytes) != 0) return Internal("the system gave no random bytes");
  return absl::BytesToHexString(random);
}

std::string FindPserver() {
  std::error_code error;
  const std::filesystem::path beside =
      std::filesystem::read_symlink("/proc/self/exe", error).replace_filename("pserver");
  return std::filesystem::exists(beside, error) ? beside.string() : "pserver";
}

class LaunchCommand final : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags.Add("--servers", &plan_.servers, "How many parameter servers to start").AtLeast(0);
    flags.Add("--trainers", &plan_.trainers, "How many copies of PROGRAM to start").AtLeast(1);
    flags.Add("--max-restarts", &plan_.max_restarts, "How often to restart the job after a failure")
        .AtLeast(0);
    flags.Add("--grace", &plan_.trainer_grace,
              "How long a process has between SIGTERM and SIGKILL");
    AddModeFlag(flags, &mode_);
    for (size_t i = 0; i < kServerFlags.size(); ++i) {
      flags.Add(kServerFlags[i].name, &server_values_[i], kServerFlags[i].help).type =
          kServerFlags[i].type;
    }
    flags.Add("--server-args", &server_arguments_, "More flags, as in --server-args=--threads=4");
    flags.Add("--pserver", &pserver_, "The server program (default: pserver, beside this one)");
    flags.Add("PROGRAM", &plan_.trainer_command, "The trainer and its arguments, after --")
        .Required();
  }

  absl::Status Run(FlagSet& flags) override {
    RETURN_IF_ERROR(PlanVariables());
    RETURN_IF_ERROR(PlanServers(flags));
    if (flags.Given("--grace")) plan_.server_grace = plan_.trainer_grace;
    ASSIGN_OR_RETURN(status_, RunGuarded([this] { return RunPlan(plan_); }));
    return status_ == 0 ? absl::OkStatus() : Aborted("the job ended with status ", status_);
  }

  int FailureStatus() const override { return status_; }

 private:
  absl::Status PlanVariables() {
    for (const char* name : kForeignVariables) plan_.variables[name] = "";
    ASSIGN_OR_RETURN(plan_.variables["SLUICE_TOKEN"], RandomHex(32));
    ASSIGN_OR_RETURN(plan_.variables["SLUICE_JOB_ID"], RandomHex(8));
    // Python holds back its output when that goes to a pipe.
    plan_.variables["PYTHONUNBUFFERED"] = "1";
    return absl::OkStatus();
  }

  absl::Status PlanServers(const FlagSet& flags) {
    std::vector<std::string>& command = plan_.server_command;
    command = {pserver_.empty() ? FindPserver() : pserver_, "--trainers", Cat(plan_.trainers)};
    for (const Flag& flag : flags.all()) {
      if (flag.name != "--mode" || flag.given.empty()) continue;
      command.insert(command.end(), {flag.name, flag.given.back()});
      plan_.variables["SLUICE_MODE"] = flag.given.back();
    }
    if (plan_.servers == 0 && mode_ != Mode::kSync) return NeedsServers("--mode");
    if (plan_.servers == 0 && !server_arguments_.empty()) return NeedsServers("--server-args");
    for (size_t i = 0; i < kServerFlags.size(); ++i) {
      const ServerFlag& flag = kServerFlags[i];
      if (flag.variable != nullptr) plan_.variables[flag.variable] = server_values_[i];
      if (server_values_[i].empty()) continue;
      if (plan_.servers == 0 && flag.variable == nullptr) return NeedsServers(flag.name);
      command.insert(command.end(), {flag.name, server_values_[i]});
    }
    command.insert(command.end(), server_arguments_.begin(), server_arguments_.end());
    return absl::OkStatus();
  }

  static absl::Status NeedsServers(const char* flag) {
    return InvalidArgument(flag, " is for servers, but --servers is 0");
  }

  Plan plan_;
  Mode mode_ = Mode::kSync;
  std::array<std::string, kServerFlags.size()> server_values_;
  std::vector<std::string> server_arguments_;
  std::string pserver_;
  int status_ = 1;
};

const Subcommand<LaunchCommand> kLaunch("launch", "Run a job's servers and trainers on this host");

}  // namespace
}  // namespace sluice::launch
