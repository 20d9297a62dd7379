#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "cluster/arbiter.h"
#include "cluster/planner.h"
#include "server/cluster/failure_view.h"
#include "sluice/server.h"

namespace sluice {

// This server's part in keeping the cluster's map. On a thread of its own, it works out what it
// would change in the newest map, and proposes that to the arbiter. Nothing else waits for the
// arbiter. Thread-safe.
class MapKeeper {
 public:
  // Backups that have been silent for so long are to count as failed.
  using ReportBackups = std::function<planner::BackupReports(absl::Duration patience)>;

  MapKeeper(const ServerOptions& options, std::unique_ptr<Arbiter> arbiter, ClusterWatch& watch,
            const FailureView& failures, ReportBackups report)
      : options_(options),
        arbiter_(std::move(arbiter)),
        watch_(watch),
        failures_(failures),
        report_(std::move(report)) {}
  ~MapKeeper() { Stop(); }

  // Puts the server on the map, and starts the thread.
  absl::Status Join(const MapServer& self);
  void Stop();
  // Has the thread look again now.
  void Wake();

  // These ask for changes, which the thread makes as soon as it can.

  // As ClusterMap.Server.founders. It does nothing if the server has a `server_count`.
  void OfferAsFounder(uint32_t founders);
  // Fails if the newest map does not allow it.
  absl::Status Resize(const v1::Resize& resize);
  // With `job_ended`, no backup takes over from the server.
  void AnnounceStop(MapServer::State state, bool job_ended);

  // Why the arbiter could not be used at the last attempt.
  absl::Status arbiter_error() const;

 private:
  struct Wishes {
    uint32_t founders = 0;
    std::optional<MapServer::State> state;
    bool job_ended = false;
    std::vector<std::pair<v1::Resize, Deadline>> resizes;
  };

  absl::Status TryToJoin(const MapServer& self);
  absl::Status CheckSettings(const v1::ClusterMap& map, const MapServer& self) const;
  void Work();
  v1::ClusterMap WorkOutNext(const v1::ClusterMap& map);
  // Proposes `next` unless that is null, and adopts whatever the arbiter has then.
  absl::Status Exchange(const v1::ClusterMap* next);

  const ServerOptions& options_;
  const std::unique_ptr<Arbiter> arbiter_;
  ClusterWatch& watch_;
  const FailureView& failures_;
  const ReportBackups report_;
  uint64_t self_ = 0;

  mutable Mutex mutex_;
  CondVar changed_;
  bool woken_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  Wishes wishes_ ABSL_GUARDED_BY(mutex_);
  absl::Status arbiter_error_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace sluice
