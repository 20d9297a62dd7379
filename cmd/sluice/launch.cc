#include <unistd.h>

#include <array>
#include <filesystem>

#include "absl/strings/escaping.h"
#include "cmd/flags/shared_flags.h"
#include "cmd/sluice/launch_job.h"
#include "cmd/sluice/subcommand.h"
#include "core/token.h"

namespace sluice::launch {
namespace {

struct ServerFlag {
  const char* name;
  const char* type;
  const char* help;
  // The environment variable that passes the value to trainers. A flag without one is only for jobs
  // with servers.
  const char* variable = nullptr;
};

// The servers check these values themselves.
constexpr auto kServerFlags = std::to_array<ServerFlag>({
    {"--checkpoint-dir", "DIR", "The folder to save to and resume from", "SLUICE_CHECKPOINT_DIR"},
    {"--checkpoint-every", "STEPS", "Steps between checkpoints", "SLUICE_CHECKPOINT_EVERY"},
    {"--checkpoint-keep", "N", "Checkpoints to keep (default: 3)", "SLUICE_CHECKPOINT_KEEP"},
    {"--config", "FILE", "The servers' TOML file"},
    {"--staleness", "N", "How many steps a trainer may lead by, with --mode ssp"},
    {"--geo-steps", "N", "Local steps between exchanges, with --mode geo"},
    {"--step-timeout", "TIME", "How long a step waits for a live trainer"},
    {"--heartbeat-timeout", "TIME", "How long a silent trainer counts as alive"},
    {"--max-memory", "SIZE", "The memory that each server may use"},
    {"--cluster", "DIR|URL", "Where the servers keep their map, which lets the job be resized"},
    {"--partitions", "N", "The most servers that the job can grow to"},
    {"--failover-timeout", "TIME", "How long a server may be silent before its backups take over"},
});

// These variables may be left over from an outer launcher. They are unset, since they would
// contradict this job's.
constexpr std::array kForeignVariables = {"SLUICE_TOKEN_FILE",
                                          "SLUICE_COORDINATOR",
                                          "PADDLE_TRAINER_ID",
                                          "PADDLE_TRAINERS_NUM",
                                          "PADDLE_PSERVERS_IP_PORT_LIST",
                                          "PADDLE_TRAINER_ENDPOINTS",
                                          "PADDLE_CURRENT_ENDPOINT",
                                          "TRAINING_ROLE"};

absl::StatusOr<std::string> RandomHex(size_t bytes) {
  std::string random(bytes, '\0');
  if (getentropy(random.data(), bytes) != 0) return Internal("the system gave no random bytes");
  return absl::BytesToHexString(random);
}

std::filesystem::path OwnProgram() {
  std::error_code ignored;
  return std::filesystem::read_symlink("/proc/self/exe", ignored);
}

std::string FindPserver() {
  std::error_code error;
  const std::filesystem::path beside = OwnProgram().replace_filename("pserver");
  return std::filesystem::exists(beside, error) ? beside.string() : "pserver";
}

class LaunchCommand final : public Command {
 public:
  void Define(FlagSet& flags) override {
    flags.Add("--servers", &plan_.servers, "How many parameter servers to start").AtLeast(0);
    flags.Add("--trainers", &plan_.trainers, "How many copies of PROGRAM to start").AtLeast(1);
    flags.Add("--max-restarts", &plan_.max_restarts, "How often to restart the job after a failure")
        .AtLeast(0);
    flags.Add("--grace", &grace_, "Time between SIGTERM and SIGKILL (default: 10 s to 10 min)")
        .initial.clear();
    AddModeFlag(flags, &mode_);
    flags
        .Add("--backups", &backups_,
             "1 keeps a copy on a second server, so that the job outlives either")
        .AtLeast(0);
    for (size_t i = 0; i < kServerFlags.size(); ++i) {
      flags.Add(kServerFlags[i].name, &server_values_[i], kServerFlags[i].help).type =
          kServerFlags[i].type;
    }
    flags.Add("--metrics-listen", &metrics_, "For the first server; each next one adds 1 to PORT");
    flags.Add("--server-args", &server_arguments_, "More flags, as in --server-args=--threads=4");
    flags.Add("--token-file", &token_file_, "Holds the job's secret (default: a random one)");
    flags.Add("--pserver", &pserver_, "The server program (default: pserver, beside this one)")
        .Takes("FILE");
    flags.Add("PROGRAM", &plan_.trainer_command, "The trainer and its arguments, after --")
        .Required();
  }

  absl::Status Run(FlagSet& flags) override {
    RETURN_IF_ERROR(PlanVariables());
    RETURN_IF_ERROR(PlanServers(flags));
    RETURN_IF_ERROR(PlanMetrics());
    RETURN_IF_ERROR(PlanCheckpoints(flags));
    if (flags.Given("--grace")) {
      plan_.trainer_grace = plan_.interrupted_trainer_grace = plan_.server_grace = grace_;
    }
    ASSIGN_OR_RETURN(status_, RunGuarded([this] { return RunPlan(plan_); }));
    return status_ == 0 ? absl::OkStatus() : Aborted("the job ended with status ", status_);
  }

  int FailureStatus() const override { return status_; }

 private:
  absl::Status PlanVariables() {
    for (const char* name : kForeignVariables) plan_.variables[name] = "";
    ASSIGN_OR_RETURN(plan_.variables["SLUICE_TOKEN"],
                     token_file_.empty() ? RandomHex(32) : ReadTokenFile(token_file_));
    ASSIGN_OR_RETURN(plan_.variables["SLUICE_JOB_ID"], RandomHex(8));
    // Python holds back its output when that goes to a pipe.
    plan_.variables["PYTHONUNBUFFERED"] = "1";
    // By default, PyTorch's idle threads spin for milliseconds on the cores that the servers need.
    if (std::getenv("OMP_WAIT_POLICY") == nullptr && std::getenv("GOMP_SPINCOUNT") == nullptr) {
      plan_.variables["GOMP_SPINCOUNT"] = "10000";
    }
    return absl::OkStatus();
  }

  absl::Status PlanServers(const FlagSet& flags) {
    std::vector<std::string>& command = plan_.server_command;
    command = {pserver_.empty() ? FindPserver() : pserver_, "--trainers", Cat(plan_.trainers)};
    for (const Flag& flag : flags.all()) {
      if (flag.name != "--mode" || flag.given.empty()) continue;
      command.insert(command.end(), {flag.name, flag.given.back()});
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
    if (backups_ > 0 && plan_.servers < 2)
      return InvalidArgument("--backups needs --servers 2 or more");
    if (backups_ > 0) command.insert(command.end(), {"--backups", Cat(backups_)});
    plan_.has_backups = backups_ > 0;
    plan_.needs_cluster_folder = backups_ > 0 && !flags.Given("--cluster");
    plan_.in_cluster = backups_ > 0 || flags.Given("--cluster");
    command.insert(command.end(), server_arguments_.begin(), server_arguments_.end());
    return absl::OkStatus();
  }

  absl::Status PlanMetrics() {
    if (metrics_.empty()) return absl::OkStatus();
    if (plan_.servers == 0) return NeedsServers("--metrics-listen");
    const absl::StatusOr<HostPort> first = ParseHostPort(metrics_);
    if (!first.ok()) return Annotate(first.status(), "--metrics-listen");
    if (plan_.servers - 1 > UINT16_MAX - first->port) {
      return InvalidArgument("--metrics-listen: ", plan_.servers, " ports from ", first->port,
                             " would pass ", UINT16_MAX);
    }
    plan_.metrics = *first;
    return absl::OkStatus();
  }

  absl::Status PlanCheckpoints(const FlagSet& flags) {
    if (plan_.variables["SLUICE_CHECKPOINT_DIR"].empty()) {
      for (const char* flag : {"--checkpoint-every", "--checkpoint-keep"}) {
        if (flags.Given(flag)) return InvalidArgument(flag, " needs --checkpoint-dir");
      }
      return absl::OkStatus();
    }
    // Processes get a long time to stop, because their last checkpoint may be large.
    plan_.interrupted_trainer_grace = plan_.server_grace = absl::Minutes(10);
    // A trainer that a signal ends in the middle of a push leaves the servers a step apart, and
    // what they save as they stop is then no checkpoint.
    if ((plan_.servers > 1 || plan_.in_cluster) && mode_ == Mode::kSync) {
      plan_.checkpoint_command = {OwnProgram(), "checkpoint"};
    }
    return absl::OkStatus();
  }

  static absl::Status NeedsServers(const char* flag) {
    return InvalidArgument(flag, " is for servers, but --servers is 0");
  }

  LaunchPlan plan_;
  Mode mode_ = Mode::kSync;
  int backups_ = 0;
  std::array<std::string, kServerFlags.size()> server_values_;
  std::vector<std::string> server_arguments_;
  std::string pserver_;
  std::string token_file_;
  std::string metrics_;
  absl::Duration grace_;
  int status_ = 1;
};

const Subcommand<LaunchCommand> kLaunch("launch", "Run a job's servers and trainers on this host");

}  // namespace
}  // namespace sluice::launch
