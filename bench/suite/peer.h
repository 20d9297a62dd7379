#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/endpoint.h"

namespace sluice::bench {

// The other side of a benchmark: a process with a Sluice server for one trainer, and one with the
// baselines' servers. They are apart because gRPC's servers in one process poll each other's
// sockets. Both end when this object, or this process, does.
class Peer {
 public:
  // `command` runs a program that calls Serve with the role that is appended to it. It gets the
  // token in SLUICE_TOKEN.
  static absl::StatusOr<std::unique_ptr<Peer>> Start(const std::vector<std::string>& command,
                                                     const std::string& host);
  // Prints the ports, and serves until standard input closes.
  static absl::Status Serve(const std::string& role, const std::string& host);

  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer();

  const std::string& token() const { return token_; }
  const HostPort& sluice() const { return sluice_; }
  const HostPort& tcp() const { return tcp_; }
  const HostPort& protobuf() const { return protobuf_; }

  // So far, of this process and the Sluice server together.
  uint64_t PageFaults() const;

 private:
  Peer() = default;

  absl::Status Spawn(std::vector<std::string> command, const char* role,
                     const std::vector<HostPort*>& endpoints);

  struct Child {
    pid_t pid = -1;
    int socket = -1;  // Its standard input and output.
  };

  std::vector<Child> children_;
  std::string token_;
  HostPort sluice_;
  HostPort tcp_;
  HostPort protobuf_;
};

}  // namespace sluice::bench
