#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sluice.pb.h"

namespace sluice {

// One look at one server.
struct ServerReport {
  std::string server;
  absl::StatusOr<v1::ServerStatus> status;
};

// `earlier` is empty, or the look before at the same servers, from which rates follow.
std::string StatusText(const std::vector<ServerReport>& reports,
                       const std::vector<ServerReport>& earlier);

std::string StatusJson(const std::vector<ServerReport>& reports, bool one_line);

}  // namespace sluice
