#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"

namespace sluice {

// What one server answered at one time, or why it did not.
struct ServerReport {
  std::string server;
  absl::StatusOr<v1::ServerStatus> status;
};

// A server that refuses the caller is not down.
bool IsDown(const absl::Status& why);

// The map, with a line for each server.
std::string ClusterText(const v1::ServerStatus::Cluster& cluster);

// `earlier` is empty, or holds the previous reports of the same servers, from which rates are
// computed.
std::string StatusText(const std::vector<ServerReport>& reports,
                       const std::vector<ServerReport>& earlier);

std::string StatusJson(const std::vector<ServerReport>& reports, bool one_line);

}  // namespace sluice
