#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace sluice {

struct HostPort {
  std::string ToString() const;

  // A name or an address, without brackets.
  std::string host;
  int port = 0;
};

// Accepts HOST:PORT and [IPV6]:PORT, with a port from 0 to 65535. Resolves nothing.
absl::StatusOr<HostPort> ParseHostPort(std::string_view text);

}  // namespace sluice
