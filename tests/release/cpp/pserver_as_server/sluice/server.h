#pragma once

// Replaces sluice::Server with a pserver process, so that tests which start a server in their own
// process can pair a client of one release with a server of another.
#define Server EmbeddedServer
#include_next "sluice/server.h"
#undef Server

#include <memory>
#include <string>

#include "tests/support/process.h"

namespace sluice {

// Passes on only the options that release 1's client tests set.
class Server {
 public:
  static absl::StatusOr<Server> Start(const ServerOptions& options) {
    constexpr const char* kModes[] = {"sync", "async", "ssp", "geo"};
    std::vector<std::string> command = {
        test::Binary("pserver"),
        Cat("--listen=", options.listen),
        Cat("--trainers=", options.trainers),
        Cat("--step-timeout=", absl::ToDoubleSeconds(options.step_timeout)),
        Cat("--heartbeat-timeout=", absl::ToDoubleSeconds(options.heartbeat_timeout)),
        Cat("--max-memory=", options.max_memory_bytes),
        options.shared_memory ? "--shared-memory" : "--no-shared-memory"};
    if (options.trainers > 0)
      command.push_back(Cat("--mode=", kModes[static_cast<int>(options.mode)]));
    if (options.mode == Mode::kSsp) command.push_back(Cat("--staleness=", options.staleness));
    if (options.mode == Mode::kGeo) command.push_back(Cat("--geo-steps=", options.geo_steps));
    Server server;
    server.process_ = std::make_unique<test::Process>(command);
    ASSIGN_OR_RETURN(const std::string line, server.process_->WaitForLine("listening on"));
    server.port_ = std::stoi(line.substr(line.rfind(':') + 1));
    return server;
  }

  int port() const { return port_; }
  std::string address() const { return Cat("127.0.0.1:", port_); }
  // A pserver exits when its job has ended.
  bool WaitForJob(absl::Duration timeout) { return process_->Wait(timeout).ok(); }

 private:
  std::unique_ptr<test::Process> process_;
  int port_ = 0;
};

}  // namespace sluice
