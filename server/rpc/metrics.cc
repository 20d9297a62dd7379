#include "server/rpc/metrics.h"

#include <netdb.h>
#include <prometheus/exposer.h>

#include <array>

#include "core/endpoint.h"
#include "core/status.h"
#include "server/rpc/metrics_page.h"

namespace sluice {
namespace {

// The HTTP server would read a name with a comma as a list of ports on every interface.
absl::StatusOr<std::string> NumericAddress(const std::string& listen) {
  ASSIGN_OR_RETURN(HostPort endpoint, ParseHostPort(listen));
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(endpoint.host.c_str(), nullptr, &hints, &found); error != 0) {
    return InvalidArgument("cannot resolve ", endpoint.host, ": ", gai_strerror(error));
  }
  const addrinfo* chosen = found;
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    if (chosen->ai_family != AF_INET && one->ai_family == AF_INET) chosen = one;
  }
  std::array<char, NI_MAXHOST> host = {};
  const int error = getnameinfo(chosen->ai_addr, chosen->ai_addrlen, host.data(), host.size(),
                                nullptr, 0, NI_NUMERICHOST);
  freeaddrinfo(found);
  if (error != 0) return InvalidArgument(endpoint.host, ": ", gai_strerror(error));
  endpoint.host = host.data();
  return endpoint.ToString();
}

}  // namespace

MetricsServer::MetricsServer() = default;
MetricsServer::~MetricsServer() = default;

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const std::string& listen,
                                                                    Engine& engine) {
  const absl::StatusOr<std::string> address = NumericAddress(listen);
  if (!address.ok()) return Annotate(address.status(), "cannot serve metrics");
  std::unique_ptr<MetricsServer> server(new MetricsServer());
  try {
    // A connection that stays silent holds one of the threads until the timeout.
    server->exposer_ = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", *address, "num_threads", "4", "request_timeout_ms", "5000"});
  } catch (const std::exception&) {
    return Unavailable("cannot serve metrics on ", listen,
                       ": the port is in use, or the address is not this machine's");
  }
  server->page_ = NewMetricsPage(engine);
  server->exposer_->RegisterCollectable(server->page_);
  return server;
}

int MetricsServer::port() const { return exposer_->GetListeningPorts().front(); }

}  // namespace sluice
