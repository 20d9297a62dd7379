#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace prometheus {
class Collectable;
class Exposer;
}  // namespace prometheus

namespace sluice {

class Engine;

// Serves an engine's metrics at /metrics over HTTP, until it is destroyed. The page is put together
// when it is asked for, on threads of its own.
class MetricsServer {
 public:
  static absl::StatusOr<std::unique_ptr<MetricsServer>> Start(const std::string& listen,
                                                              Engine& engine);
  ~MetricsServer();

  int port() const;

 private:
  MetricsServer();

  std::shared_ptr<prometheus::Collectable> page_;
  std::unique_ptr<prometheus::Exposer> exposer_;
};

}  // namespace sluice
