#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "server/cluster/backup.h"
#include "server/cluster/primary.h"

namespace sluice {

// The copies of partitions that are on this server. It makes them what the map says: it begins
// them, promotes them, has them copied, and frees them. Thread-safe.
class LocalCopies {
 public:
  // `hang_up` stops an engine's service, and closes its clients' links.
  LocalCopies(ClusterContext& context, std::function<void(Engine&)> hang_up)
      : context_(context), hang_up_(std::move(hang_up)) {}

  // Does what is due, and leaves long work to other threads. Call it often, from one thread.
  void Reconcile(const MapPtr& map);
  // Whether it has followed the map of that epoch, and no primary is on its way here or away.
  bool IsSettled(uint64_t epoch) const;
  // Frees all copies. Call it after the last Reconcile.
  void Close();

  absl::StatusOr<std::shared_ptr<Engine>> FindPrimary(int partition) const;
  // Null if it is not here.
  std::shared_ptr<Backup> FindBackup(uint64_t copy) const;
  // The engines of the primaries, by partition.
  std::vector<std::shared_ptr<Engine>> Primaries() const;
  planner::BackupReports Report(absl::Duration patience) const;
  // Why a partition could not begin here, if one could not. After Close, also why the job failed.
  absl::Status failure() const;

 private:
  // At most one of the two is set, and neither while a thread is opening or promoting it.
  struct Copy {
    int partition = 0;
    std::shared_ptr<Primary> primary;
    std::shared_ptr<Backup> backup;
    // That of the map which a primary has last followed.
    uint64_t epoch = 0;
  };

  std::shared_ptr<Engine> NewEngine(const v1::ClusterMap& map, int partition) const;
  void Reconcile(const MapPtr& map, int partition, uint64_t id);
  void Begin(const MapPtr& map, int partition, uint64_t id);
  void TakeOver(const MapPtr& map, int partition, uint64_t id,
                const std::shared_ptr<Backup>& backup);
  void Set(uint64_t id, Copy copy);
  void RetireUnlisted(const v1::ClusterMap& map);
  void FreeRetired();
  void StartNextCopy();
  void Retire(std::shared_ptr<Engine> engine);

  ClusterContext& context_;
  const std::function<void(Engine&)> hang_up_;
  std::atomic<bool> copying_ = false;

  mutable Mutex mutex_;
  // By id.
  std::map<uint64_t, Copy> copies_ ABSL_GUARDED_BY(mutex_);
  std::set<uint64_t> lost_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<Primary>> resigned_ ABSL_GUARDED_BY(mutex_);
  // An engine cannot end on one of its own threads, so it waits here until nobody else has it.
  std::vector<std::shared_ptr<Engine>> retired_ ABSL_GUARDED_BY(mutex_);
  uint64_t settled_epoch_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);

  // Apart, so that a takeover never waits for a restore or a copy.
  std::optional<ThreadPool> promoters_{2};
  std::optional<ThreadPool> openers_{std::clamp(CoreCount(), 2, 4)};
  std::optional<ThreadPool> copier_{1};
};

}  // namespace sluice
