#include "bench/suite/peer.h"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <optional>
#include <sstream>

#include "bench/suite/protobuf_baseline.h"
#include "bench/suite/tcp_baseline.h"
#include "core/hash.h"
#include "core/status.h"
#include "core/token.h"
#include "sluice/server.h"

namespace sluice::bench {
namespace {

uint64_t MinorFaultsOf(pid_t pid) {
  std::string line;
  std::getline(std::ifstream(Cat("/proc/", pid, "/stat")), line);
  // The count is the eighth field after the program's name, which may hold spaces.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string skipped;
  for (int i = 0; i < 7; ++i) fields >> skipped;
  uint64_t faults = 0;
  fields >> faults;
  return faults;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Peer>> Peer::Start(const std::vector<std::string>& command,
                                                  const std::string& host) {
  std::unique_ptr<Peer> peer(new Peer());
  peer->token_ = Cat(RandomId(), RandomId());
  setenv("SLUICE_TOKEN", peer->token_.c_str(), 1);
  peer->sluice_.host = peer->tcp_.host = peer->protobuf_.host = host;
  RETURN_IF_ERROR(peer->Spawn(command, "sluice", {&peer->sluice_}));
  RETURN_IF_ERROR(peer->Spawn(command, "baselines", {&peer->tcp_, &peer->protobuf_}));
  return peer;
}

absl::Status Peer::Spawn(std::vector<std::string> command, const char* role,
                         const std::vector<HostPort*>& endpoints) {
  command.emplace_back(role);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return Unavailable("cannot make a socket pair");
  }
  Child& child = children_.emplace_back(Child{.socket = ends[0]});
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawnp(&child.pid, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);

  std::string line;
  for (char c = 0; read(child.socket, &c, 1) == 1 && c != '\n';) line += c;
  std::istringstream ports(line);
  for (HostPort* endpoint : endpoints) {
    if (!(ports >> endpoint->port)) return Unavailable(command[0], " did not start the peer");
  }
  return absl::OkStatus();
}

absl::Status Peer::Serve(const std::string& role, const std::string& host) {
  std::optional<Server> server;
  std::shared_ptr<void> protobuf;
  if (role == "sluice") {
    ServerOptions options = {.listen = HostPort{host, 0}.ToString(), .trainers = 1};
    ASSIGN_OR_RETURN(options.credentials.token, TokenFromEnvironment());
    ASSIGN_OR_RETURN(server, Server::Start(options));
    std::cout << server->port() << std::endl;
  } else {
    ASSIGN_OR_RETURN(const int tcp_port, ServeTcp(host));
    int protobuf_port = 0;
    ASSIGN_OR_RETURN(protobuf, ServeProtobuf(host, protobuf_port));
    std::cout << tcp_port << ' ' << protobuf_port << std::endl;
  }
  std::cin.ignore(std::numeric_limits<std::streamsize>::max());
  std::_Exit(0);  // Freeing millions of rows one by one would take seconds.
}

uint64_t Peer::PageFaults() const {
  return MinorFaultsOf(getpid()) + MinorFaultsOf(children_.front().pid);
}

Peer::~Peer() {
  for (const Child& child : children_) {
    close(child.socket);
    if (child.pid > 0) waitpid(child.pid, nullptr, 0);
  }
}

}  // namespace sluice::bench
