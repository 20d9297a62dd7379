#include "server/server_options.h"

#include <algorithm>

#include "core/hash.h"
#include "core/memory/memory_budget.h"
#include "core/status.h"
#include "core/thread/thread_pool.h"
#include "server/training/membership.h"

namespace sluice {

absl::Status CheckServerOptions(const ServerOptions& options) {
  if (options.trainers < 0 || options.trainers > Membership::kMaxTrainers) {
    return InvalidArgument("trainers must be between 0 and ", Membership::kMaxTrainers, ", not ",
                           options.trainers);
  }
  if (options.staleness < 0) return InvalidArgument("staleness must not be negative");
  if (options.geo_steps < 1) return InvalidArgument("geo steps must be at least 1");
  if (options.threads < 0) return InvalidArgument("threads must not be negative");
  if (options.step_timeout <= absl::ZeroDuration() ||
      options.heartbeat_timeout <= absl::ZeroDuration()) {
    return InvalidArgument("the step timeout and the heartbeat timeout must be positive");
  }
  if (options.checkpoint_every != 0 && options.checkpoint_dir.empty()) {
    return InvalidArgument("--checkpoint-every needs --checkpoint-dir");
  }
  if (FollowsCheckpoints(options) && options.checkpoint_dir.empty()) {
    return InvalidArgument("--serve needs --checkpoint-dir, or --trainers");
  }
  if (FollowsCheckpoints(options) && options.checkpoint_every != 0) {
    return InvalidArgument("--serve without --trainers never saves; leave out --checkpoint-every");
  }
  if (options.checkpoint_keep < 1) return InvalidArgument("at least 1 checkpoint must be kept");
  if (options.server_count < 0 || options.server_count > kShards || options.server_index < 0 ||
      options.server_index >= std::max(1, options.server_count)) {
    return InvalidArgument("--server-index ", options.server_index,
                           " must be below --server-count ", options.server_count,
                           ", which is at most ", kShards);
  }
  return absl::OkStatus();
}

uint64_t MemoryLimitOf(const ServerOptions& options) {
  return options.max_memory_bytes != 0 ? options.max_memory_bytes
                                       : MemoryBudget::MachineBytes() / 5 * 4;
}

// With two or more, one long task leaves a thread for the short ones.
int ThreadsOfEachKind(const ServerOptions& options) {
  return options.threads != 0 ? options.threads : std::clamp(CoreCount(), 2, 16);
}

}  // namespace sluice
