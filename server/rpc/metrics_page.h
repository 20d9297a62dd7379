#pragma once

#include <memory>

namespace prometheus {
class Collectable;
}

namespace sluice {

class Engine;

// The metrics of docs/monitoring.md. `engine` must outlive the page.
std::shared_ptr<prometheus::Collectable> NewMetricsPage(Engine& engine);

}  // namespace sluice
