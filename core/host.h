#pragma once

#include <string>

namespace sluice {

// The same for two processes only if they run as one user on one kernel, and see each other's
// process ids.
std::string HostId();

}  // namespace sluice
