#pragma once

#include <cstdint>

#include "sluice/server.h"

namespace sluice {

// The options' limit on memory, or else the default for this process.
uint64_t MemoryLimitOf(const ServerOptions& options);

}  // namespace sluice
