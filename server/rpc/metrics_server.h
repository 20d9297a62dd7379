#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "absl/status/statusor.h"
#include "core/descriptor.h"

namespace sluice {

// Serves one page at /metrics over HTTP, on one thread, until it is destroyed. prometheus-cpp's own
// server has no IPv6 in Debian, and changes the process's handling of SIGPIPE.
class MetricsServer {
 public:
  using Page = std::function<std::string()>;

  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const std::string& listen, Page page);

  MetricsServer(Descriptor listener, Descriptor stop, Page page);
  ~MetricsServer();

  int port() const;

 private:
  void Serve() const;

  const Descriptor listener_;
  const Descriptor stop_;
  const Page page_;
  std::thread thread_;
};

// The whole response to the bytes that have come so far, or nothing if more must come.
std::optional<std::string> AnswerHttp(std::string_view request, const MetricsServer::Page& page);

}  // namespace sluice
