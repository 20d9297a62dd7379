#pragma once

#include <functional>
#include <string>

namespace sluice {

class Engine;

// Gives the metrics of docs/monitoring.md, in Prometheus's text format. `engine` must outlive the
// function, which is not thread-safe.
std::function<std::string()> MetricsOf(Engine& engine);

}  // namespace sluice
