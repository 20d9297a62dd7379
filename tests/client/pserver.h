#pragma once

#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "tests/support/cluster.h"
#include "tests/support/process.h"

namespace sluice::test {

// The pserver program, ready to serve.
class PserverProcess {
 public:
  explicit PserverProcess(const std::vector<std::string>& flags = {},
                          const std::string& listen = "127.0.0.1:0")
      : process_(Command(flags, listen)) {
    const std::string line = Must(process_.WaitForLine("listening on"));
    port_ = std::stoi(line.substr(line.rfind(':') + 1));
  }

  Process& process() { return process_; }
  int port() const { return port_; }
  std::string address() const { return Cat("127.0.0.1:", port_); }

 private:
  static std::vector<std::string> Command(std::vector<std::string> flags,
                                          const std::string& listen) {
    flags.insert(flags.begin(), {Binary("pserver"), "--listen", listen});
    return flags;
  }

  Process process_;
  int port_ = 0;
};

// A number from /proc/PID/status. Sizes are in KiB.
inline uint64_t ProcessFigure(pid_t pid, const std::string& key) {
  std::ifstream status(Cat("/proc/", pid, "/status"));
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key + ':')) return std::stoull(line.substr(key.size() + 1));
  }
  return 0;
}

}  // namespace sluice::test
