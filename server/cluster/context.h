#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>

#include "core/hash.h"
#include "core/thread/timer.h"
#include "server/resources.h"
#include "sluice/server.h"
#include "transport/dialer.h"

namespace sluice {

// What the copies on one server of a cluster have in common. Thread-safe.
struct ClusterContext {
  ClusterContext(const ServerOptions& server_options, std::shared_ptr<ServerResources> shared)
      : options(server_options), resources(std::move(shared)) {}

  const ServerOptions& options;
  const std::shared_ptr<ServerResources> resources;
  // As in ClusterMap.Server.
  const uint64_t server_id = RandomId();
  // Says that a copy has come to a point that the map, or the other copies, should follow. It does
  // not block, and is safe under any lock.
  std::function<void()> wake;

  Timer timer;
  // For the links to backups.
  std::unique_ptr<Dialer> dialer;
  // Start the writes that were queued under an engine's locks.
  std::optional<ThreadPool> senders{std::clamp(CoreCount() / 4, 1, 4)};

  // As in ServerStatus.Cluster.
  std::atomic<uint64_t> copied_bytes = 0;
  std::atomic<uint64_t> replicated_bytes = 0;
};

}  // namespace sluice
