#include "core/thread/parallel.h"

#include <vector>

#include "core/memory/memory_budget.h"
#include "core/status.h"

namespace sluice {

absl::Status RunTasks(ThreadPool* pool, int64_t count,
                      absl::FunctionRef<absl::Status(int64_t)> task) {
  if (pool == nullptr || count < 2) {
    for (int64_t i = 0; i < count; ++i) RETURN_IF_ERROR(task(i));
    return absl::OkStatus();
  }
  std::vector<absl::Status> results(count);
  const MemoryBudget::Spending::Delegate spending;
  pool->ParallelFor(count, 1,
                    [&](int64_t i, int64_t) { spending.Run([&] { results[i] = task(i); }); });
  for (const absl::Status& result : results) RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

}  // namespace sluice
