#include "cmd/pserver/heap_trimmer.h"

#include <malloc.h>

#include <algorithm>

#include "core/memory/block_pool.h"
#include "server/server_options.h"

namespace sluice {
namespace {

// About what the program takes with no data.
constexpr uint64_t kIdleProcessBytes = 32 * kMiB;
// A process that is large because the server is full gains nothing from trimming again and again.
constexpr uint64_t kGrowthToTrim = 8 * kMiB;
constexpr double kMostGrowthPerSecond = 16e9;

}  // namespace

HeapTrimmer::HeapTrimmer(uint64_t max_memory_bytes)
    : limit_(MemoryLimitOf({.max_memory_bytes = max_memory_bytes})) {
#ifdef __GLIBC__
  // Only the first arena can be trimmed to its end, and each other may keep up to 64 MiB. The
  // default limit of a large machine leaves room for that.
  if (max_memory_bytes != 0 || limit_ < 4 * kGiB) mallopt(M_ARENA_MAX, 1);
#endif
}

absl::Duration HeapTrimmer::Check() {
  const uint64_t bytes = resident_.bytes();
  const double room = static_cast<double>(limit_) + kIdleProcessBytes - bytes;
  least_bytes_ = std::min(least_bytes_, bytes);
  if (room < 0 && bytes > least_bytes_ + kGrowthToTrim) {
    BlockPool::Host().Trim(0);
#ifdef __GLIBC__
    malloc_trim(0);
#endif
    least_bytes_ = resident_.bytes();
  }
  return std::clamp(absl::Seconds(room / kMostGrowthPerSecond), absl::Milliseconds(4),
                    absl::Milliseconds(50));
}

}  // namespace sluice
