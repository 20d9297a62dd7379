#include "cmd/sluice/launch_job.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::launch {
namespace {

using Group = std::vector<const Child*>;

constexpr const char* kLaunchHost = "127.0.0.1";

// Returns `count` free ports. All are bound at the same time, so that they differ.
absl::StatusOr<std::vector<int>> FindFreePorts(int count) {
  std::vector<int> sockets;
  const absl::Cleanup close_all = [&sockets] {
    std::for_each(sockets.begin(), sockets.end(), close);
  };
  std::vector<int> ports;
  while (ports.size() < count) {
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    const int bound = sockets.emplace_back(socket(AF_INET, SOCK_STREAM, 0));
    if (bound < 0 || bind(bound, generic, size) != 0 || getsockname(bound, generic, &size) != 0) {
      return ResourceExhausted("cannot find a free port: ", std::strerror(errno));
    }
    ports.push_back(ntohs(address.sin_port));
  }
  return ports;
}

bool AllEnded(const Group& group) {
  return std::all_of(group.begin(), group.end(), [](const Child* child) { return child->status; });
}

struct Outcome {
  int status = 0;
  // Whether another attempt could go better.
  bool retry = false;
};

// What outlasts an attempt.
struct Site {
  ~Site() { RemoveFolder(); }

  void RemoveFolder() {
    std::error_code ignored;
    if (!folder.empty()) std::filesystem::remove_all(std::exchange(folder, ""), ignored);
  }

  // One for each server, which is 0 until that has chosen.
  std::vector<int> ports;
  // For the servers' port files, and the cluster's map, which a server that was added also uses.
  std::string folder;
};

// One start of all the job's processes.
class Attempt {
 public:
  Attempt(const LaunchPlan& plan, int number, Site& site)
      : plan_(plan), number_(number), site_(site) {
    variables_["SLUICE_RESTART"] = Cat(number);
  }

  Outcome Run() {
    if (number_ > 0) children_.Say(Cat("restart ", number_, " of ", plan_.max_restarts));
    absl::Status started = StartServers();
    if (started.ok() && Healthy()) started = StartTrainers();
    if (!started.ok()) {
      children_.Say(Cat(started.message()));
      StopAll();
      return {absl::IsNotFound(started) ? 127 : 1};
    }
    while (Healthy() && !AllEnded(trainers_)) {
      children_.Poll(After(absl::InfiniteDuration()));
      if (plan_.has_backups) RestartFailedServers();
    }
    if (children_.stop_signal() != 0) {
      Interrupt();
      return {128 + children_.stop_signal()};
    }
    if (Healthy()) Stop(servers_, plan_.server_grace);
    return Failure() == nullptr ? Outcome{} : Fail();
  }

 private:
  // Of the processes that have been one server: when the last began, and how many ended soon.
  struct Lives {
    Clock::time_point began;
    int short_ones = 0;
  };

  // Returns the child that most likely caused the failure. Processes that lose a peer exit with 1,
  // so any other status is nearer to the cause.
  const Child* Failure() const {
    const Child* failure = nullptr;
    for (const Child* child : children_.ended()) {
      if (replaced_.contains(child)) continue;
      if (*child->status == 0 || (stopping_ && *child->status == 128 + SIGTERM)) continue;
      if (failure == nullptr || (*failure->status == 1 && *child->status != 1)) failure = child;
    }
    return failure;
  }

  bool Healthy() const { return Failure() == nullptr && children_.stop_signal() == 0; }

  // One that exits with an error has said why, and would do so again. One that a signal keeps
  // ending at once has no better prospects.
  void RestartFailedServers() {
    constexpr absl::Duration kShortLife = absl::Seconds(10);
    constexpr int kMostShortLives = 5;
    for (int index = 0; index < plan_.servers; ++index) {
      const Child& failed = *servers_[index];
      if (!failed.status || !failed.signalled) continue;
      Lives& lives = lives_[index];
      lives.short_ones =
          Since(std::exchange(lives.began, Clock::now())) < kShortLife ? lives.short_ones + 1 : 0;
      if (lives.short_ones > kMostShortLives) return;
      const absl::StatusOr<const Child*> server = StartServer(index);
      if (!server.ok()) return children_.Say(Cat(server.status().message()));
      children_.Say(Cat(failed.name, " ", failed.DescribeEnd(),
                        "; its backups take over, and it is now process ", (*server)->pid));
      replaced_.insert(&failed);
      servers_[index] = *server;
    }
  }

  Outcome Fail() {
    // The process that caused the failure may be a moment slower to exit than its peers.
    const Deadline settled = After(absl::Milliseconds(300));
    while (*Failure()->status == 1 && !AllEnded(trainers_) && Clock::now() < settled) {
      children_.Poll(settled);
    }
    const Child& failure = *Failure();
    for (const Child* server : servers_) {
      if (server->status == 0 && !stopping_) children_.Say(Cat(server->name, " had stopped"));
    }
    children_.Say(Cat(failure.name, " ", failure.DescribeEnd()));
    StopAll();
    // A server that refuses to start will refuse again.
    const bool refused = trainers_.empty() && !failure.signalled;
    return {*failure.status, !refused && children_.stop_signal() == 0};
  }

  void Interrupt() {
    children_.Say("stopping the job; interrupt again to kill it");
    if (!plan_.checkpoint_command.empty() && !trainers_.empty()) AskForCheckpoint();
    Stop(trainers_, plan_.interrupted_trainer_grace);
    Stop(servers_, plan_.server_grace);
  }

  // Asks the servers for a checkpoint, and ignores the result: they log what they save, and they
  // refuse in a job whose trainers save by themselves.
  void AskForCheckpoint() {
    const absl::StatusOr<const Child*> asker =
        children_.Start("checkpoint", plan_.checkpoint_command, ClientVariables(), /*silent=*/true);
    if (!asker.ok()) return children_.Say(Cat(asker.status().message()));
    const Deadline deadline = After(plan_.server_grace);
    while (!(*asker)->status && !AllEnded(trainers_) && !children_.impatient() &&
           Clock::now() < deadline) {
      children_.Poll(deadline);
    }
    Children::Signal(**asker, SIGKILL);
  }

  std::string PortFile(int index) const { return Cat(site_.folder, "/", index); }

  absl::StatusOr<const Child*> StartServer(int index) {
    unlink(PortFile(index).c_str());
    std::vector<std::string> command = plan_.server_command;
    command.insert(command.end(), {"--listen", Cat(kLaunchHost, ":", site_.ports[index]),
                                   "--port-file", PortFile(index), "--server-index", Cat(index),
                                   "--server-count", Cat(plan_.servers)});
    if (plan_.needs_cluster_folder)
      command.insert(command.end(), {"--cluster", site_.folder + "/cluster"});
    if (std::optional<HostPort> metrics = plan_.metrics) {
      if (metrics->port != 0) metrics->port += index;
      command.insert(command.end(), {"--metrics-listen", metrics->ToString()});
    }
    return children_.Start(Cat("server ", index), command, variables_);
  }

  Variables ClientVariables() const {
    Variables variables = variables_;
    variables["SLUICE_SERVERS"] = absl::StrJoin(addresses_, ",");
    return variables;
  }

  absl::Status MakeFolder() {
    std::error_code ignored;
    std::string folder = std::filesystem::temp_directory_path(ignored) / "sluice-launch-XXXXXX";
    if (mkdtemp(folder.data()) == nullptr) {
      return Internal("cannot make ", folder, ": ", std::strerror(errno), "; set TMPDIR");
    }
    site_.folder = folder;
    return absl::OkStatus();
  }

  absl::Status StartServers() {
    if (plan_.servers == 0) return absl::OkStatus();
    if (site_.folder.empty()) RETURN_IF_ERROR(MakeFolder());
    for (int index = 0; index < plan_.servers; ++index) {
      ASSIGN_OR_RETURN(const Child* server, StartServer(index));
      servers_.push_back(server);
    }
    for (int index = 0; index < plan_.servers; ++index) RETURN_IF_ERROR(AwaitServer(index));
    if (plan_.needs_cluster_folder)
      children_.Say(Cat("the servers have --cluster ", site_.folder, "/cluster"));
    if (!plan_.has_backups) site_.RemoveFolder();
    return absl::OkStatus();
  }

  // Waits for the server to write its port. Loading its initial values can take any time, so this
  // waits for as long as the server lives.
  absl::Status AwaitServer(int index) {
    const Child& server = *servers_[index];
    for (int port = 0; Healthy(); children_.Poll(After(absl::Milliseconds(5)))) {
      if (std::ifstream(PortFile(index)) >> port) {
        // A cluster knows its servers by their addresses.
        if (plan_.in_cluster) site_.ports[index] = port;
        addresses_.push_back(Cat(kLaunchHost, ":", port));
        children_.Say(Cat(server.name, " is process ", server.pid, " at ", addresses_.back()));
        break;
      }
      if (server.status) return Internal(server.name, " exited before it was ready");
    }
    return absl::OkStatus();
  }

  absl::Status StartTrainers() {
    ASSIGN_OR_RETURN(const std::vector<int> ports, FindFreePorts(plan_.trainers + 1));
    std::vector<std::string> endpoints(plan_.trainers);
    for (int rank = 0; rank < plan_.trainers; ++rank) {
      endpoints[rank] = Cat(kLaunchHost, ":", ports[rank]);
    }
    Variables variables = ClientVariables();
    variables["SLUICE_ENDPOINTS"] = absl::StrJoin(endpoints, ",");
    variables["MASTER_ADDR"] = kLaunchHost;
    variables["MASTER_PORT"] = Cat(ports.back());
    for (const char* name : {"SLUICE_WORLD", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}) {
      variables[name] = Cat(plan_.trainers);
    }
    for (int rank = 0; rank < plan_.trainers; ++rank) {
      for (const char* name : {"SLUICE_RANK", "SLUICE_LOCAL_RANK", "RANK", "LOCAL_RANK"}) {
        variables[name] = Cat(rank);
      }
      variables["SLUICE_ENDPOINT"] = endpoints[rank];
      ASSIGN_OR_RETURN(const Child* trainer,
                       children_.Start(Cat("trainer ", rank), plan_.trainer_command, variables));
      trainers_.push_back(trainer);
      children_.Say(Cat(trainer->name, " is process ", trainer->pid));
    }
    return absl::OkStatus();
  }

  // Trainers go first, so that none of them reports a lost server.
  void StopAll() {
    Stop(trainers_, plan_.trainer_grace);
    Stop(servers_, plan_.server_grace);
  }

  void Stop(const Group& group, absl::Duration grace) {
    stopping_ = true;
    const Deadline deadline = After(grace);
    for (const Child* child : group) Children::Signal(*child, SIGTERM);
    while (!AllEnded(group) && !children_.impatient() && Clock::now() < deadline) {
      children_.Poll(deadline);
    }
    for (const Child* child : group) {
      Children::Signal(*child, SIGKILL);
      if (!child->status) children_.Say(Cat(child->name, " did not stop in time; killing it"));
    }
    while (!AllEnded(group)) children_.Poll(After(absl::InfiniteDuration()));
  }

  const LaunchPlan& plan_;
  const int number_;
  Site& site_;
  Variables variables_ = plan_.variables;
  Children children_;
  Group servers_;
  Group trainers_;
  std::map<int, Lives> lives_;
  // Servers that have failed, and have been started again.
  std::set<const Child*> replaced_;
  std::vector<std::string> addresses_;
  bool stopping_ = false;
};

}  // namespace

int RunPlan(const LaunchPlan& plan) {
  Site site = {.ports = std::vector<int>(plan.servers)};
  for (int number = 0;; ++number) {
    const Outcome outcome = Attempt(plan, number, site).Run();
    if (!outcome.retry || number == plan.max_restarts) return outcome.status;
  }
}

}  // namespace sluice::launch
