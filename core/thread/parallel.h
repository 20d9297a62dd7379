#pragma once

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "core/thread/thread_pool.h"

namespace sluice {

// Calls task(i) for each i in [0, count), across `pool` if that is not null, and returns the error
// with the lowest i. Tasks after that one may not run. All charge memory as the calling thread
// does.
absl::Status RunTasks(ThreadPool* pool, int64_t count,
                      absl::FunctionRef<absl::Status(int64_t)> task);

}  // namespace sluice
