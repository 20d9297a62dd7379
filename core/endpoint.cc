#include "core/endpoint.h"

#include <charconv>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

std::string HostPort::ToString() const {
  return host.find(':') == std::string::npos ? Cat(host, ":", port) : Cat("[", host, "]:", port);
}

absl::StatusOr<HostPort> ParseHostPort(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos || text.ends_with(']')) {
    return InvalidArgument(Quote(text), " has no port; write HOST:PORT");
  }
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    return InvalidArgument(Quote(text), " is not HOST:PORT; write an IPv6 address as [::1]:6170");
  }
  if (host.empty() || host.find_first_of(" \t\n/[]") != std::string_view::npos) {
    return InvalidArgument(Quote(text), " has no valid host; write HOST:PORT");
  }
  int port = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data() + colon + 1, end, port).ptr != end || port < 0 || port > 65535) {
    return InvalidArgument(Quote(text), " has no valid port; ports go up to 65535");
  }
  return HostPort{std::string(host), port};
}

}  // namespace sluice
