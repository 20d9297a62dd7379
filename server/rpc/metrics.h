#pragma once

#include <functional>
#include <string>

#include "server/resources.h"

namespace sluice {

// Gives the metrics of docs/monitoring.md, in Prometheus's text format. `resources` must outlive
// the function, which is not thread-safe.
std::function<std::string()> MetricsOf(ServerResources& resources,
                                       std::function<v1::ServerStatus()> status);

}  // namespace sluice
