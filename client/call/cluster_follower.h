#pragma once

#include <memory>
#include <span>

#include "client/call/client_session.h"
#include "transport/cluster_watch.h"

namespace sluice {

// Keeps each of a client's sessions pointed at its partition's primary. Thread-safe.
//
// Close it, then stop the timer and destroy the dialer, and only then destroy it.
class ClusterFollower {
 public:
  using Sessions = std::span<const std::unique_ptr<ClientSession>>;

  ClusterFollower(const ClientOptions& options, Dialer& dialer, Timer& timer);

  // Waits until the cluster has formed.
  absl::StatusOr<MapPtr> AwaitPartitions(Deadline deadline);
  // Of the listed servers that have answered so far.
  absl::Status CheckOneCluster() const;
  // Takes one session for each partition, which must outlive Close.
  void Direct(Sessions sessions);
  void Close() { watch_.Close(); }

 private:
  void Redirect();

  const ClientOptions& options_;
  ClusterWatch watch_;

  Mutex mutex_;
  Sessions sessions_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
