#pragma once

#include "core/memory/memory_budget.h"
#include "core/thread/thread_pool.h"
#include "server/monitor/telemetry.h"
#include "server/server_options.h"

namespace sluice {

// What a server has once, however many engines it runs.
struct ServerResources {
  explicit ServerResources(const ServerOptions& options)
      : budget(MemoryLimitOf(options)),
        pool((options.threads != 0 ? options.threads : CoreCount()) - 1) {}

  const MemoryBudget budget;
  Telemetry telemetry;
  // Shares one large task with the thread that began it.
  ThreadPool pool;
};

}  // namespace sluice
