#pragma once

#include <map>
#include <memory>
#include <vector>

#include "cluster/planner.h"
#include "server/cluster/backup_link.h"
#include "transport/messages/cluster_map.h"

namespace sluice {

// The copy of a partition that serves clients. It passes its engine's journal on to the backups,
// and lets answers leave as those allow. Thread-safe.
class Primary : public std::enable_shared_from_this<Primary> {
 public:
  struct WantedCopy {
    std::shared_ptr<BackupLink> link;
    // Lower comes first.
    int urgency = 0;
  };

  Primary(ClusterContext& context, std::shared_ptr<Engine> engine, uint64_t copy)
      : context_(context), engine_(std::move(engine)), copy_(copy) {}

  // Call it once, before the engine leads. `partition` has this copy as its primary.
  void Start(const v1::ClusterMap& map, const MapPartition& partition);
  // Opens and closes the links to backups, as a newer map has them.
  void Follow(const v1::ClusterMap& map, const MapPartition& partition);

  const std::shared_ptr<Engine>& engine() const { return engine_; }
  // A partition that begins takes no client until its first backups are in sync, or have gone.
  bool is_ready() const;
  // Backups that have been silent for `patience` count as failed.
  void Report(absl::Duration patience, planner::BackupReports& reports) const;
  std::vector<WantedCopy> WantedCopies() const;

  // The map no longer has this copy. It stops answering, and hands its last entries over to the
  // copies that `partition` has now.
  void Resign(const MapPartition& partition);
  // Whether that is done, or has been given up.
  bool has_handed_over() const;
  void Close();

 private:
  struct Backup {
    std::shared_ptr<BackupLink> link;
    bool is_local = false;
    bool in_sync = false;
    bool is_first = false;
    // It has every change that was ever acknowledged once it has applied this position.
    std::optional<uint64_t> caught_up_at;
    bool caught_up = false;
  };

  void OnRecord(const RecordPtr& record);
  void Refresh();
  // Returns the successor's link once that is to be released.
  std::shared_ptr<BackupLink> AdvanceHandover() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether a handover need not wait for that backup.
  bool IsLost(const BackupLink::Status& status) const;

  ClusterContext& context_;
  const std::shared_ptr<Engine> engine_;
  const uint64_t copy_;

  // Taken after the journal's lock, and before those of the links.
  mutable Mutex mutex_;
  std::map<uint64_t, Backup> backups_ ABSL_GUARDED_BY(mutex_);
  // No copy is taken before this, so that one which keeps failing does not keep the server busy.
  Deadline next_copy_ ABSL_GUARDED_BY(mutex_);
  // After Resign: the copy that takes over, which is 0 once it has been released.
  std::optional<uint64_t> successor_ ABSL_GUARDED_BY(mutex_);
  Deadline handover_ends_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
