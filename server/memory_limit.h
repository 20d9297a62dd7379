#pragma once

#include <cstdint>

#include "core/memory/memory_budget.h"
#include "sluice/server.h"

namespace sluice {

// The options' limit on memory, or else the default for this process.
inline uint64_t MemoryLimitOf(const ServerOptions& options) {
  return options.max_memory_bytes != 0 ? options.max_memory_bytes
                                       : MemoryBudget::MachineBytes() / 5 * 4;
}

}  // namespace sluice
