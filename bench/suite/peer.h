#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/endpoint.h"

namespace sluice::bench {

// The second process of a benchmark: a Sluice server for one trainer, and the baselines' servers.
// It ends when this object, or this process, does.
class Peer {
 public:
  // `command` runs a program that calls Serve. It gets the token in SLUICE_TOKEN.
  static absl::StatusOr<std::unique_ptr<Peer>> Start(const std::vector<std::string>& command,
                                                     const std::string& host);
  // Prints the ports, and serves until standard input closes.
  static absl::Status Serve(const std::string& host);

  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer();

  const std::string& token() const { return token_; }
  const HostPort& sluice() const { return sluice_; }
  const HostPort& tcp() const { return tcp_; }
  const HostPort& protobuf() const { return protobuf_; }

 private:
  Peer() = default;

  pid_t pid_ = -1;
  int socket_ = -1;  // The peer's standard input and output.
  std::string token_;
  HostPort sluice_;
  HostPort tcp_;
  HostPort protobuf_;
};

}  // namespace sluice::bench
