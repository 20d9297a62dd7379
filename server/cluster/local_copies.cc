#include "server/cluster/local_copies.h"

#include <algorithm>

#include "core/status.h"

namespace sluice {

std::shared_ptr<Engine> LocalCopies::NewEngine(const v1::ClusterMap& map, int partition) const {
  ServerOptions options = context_.options;
  options.server_index = partition;
  options.server_count = map.partitions_size();
  // The server has several engines, which work side by side.
  options.threads = std::max(2, ThreadsOfEachKind(options) / 4);
  const uint64_t instance = Mix(map.id() + map.partitions(partition).origin()) | 1;
  return std::make_shared<Engine>(std::move(options), context_.resources,
                                  PartitionIdentity{map.id(), instance});
}

void LocalCopies::Reconcile(const MapPtr& map) {
  RetireUnlisted(*map);
  bool settled = true;
  for (int partition = 0; partition < map->partitions_size(); ++partition) {
    for (const MapCopy& copy : map->partitions(partition).copies()) {
      if (copy.server() != context_.server_id) continue;
      Reconcile(map, partition, copy.id());
      MutexLock lock(mutex_);
      const auto found = copies_.find(copy.id());
      settled &= copy.id() != map->partitions(partition).copies(0).id() || found == copies_.end() ||
                 found->second.primary != nullptr;
    }
  }
  FreeRetired();
  StartNextCopy();
  MutexLock lock(mutex_);
  if (settled && resigned_.empty()) settled_epoch_ = map->epoch();
}

void LocalCopies::Reconcile(const MapPtr& map, int partition, uint64_t id) {
  const MapPartition& listed = map->partitions(partition);
  const bool leads = listed.copies(0).id() == id;
  std::optional<Copy> copy;
  {
    MutexLock lock(mutex_);
    if (const auto found = copies_.find(id); found != copies_.end()) copy = found->second;
    if (!copy && leads && listed.origin() != id) return void(lost_.insert(id));
  }
  if (!copy && leads) return Begin(map, partition, id);
  if (!copy)
    return Set(
        id, {partition, nullptr, std::make_shared<Backup>(context_, NewEngine(*map, partition))});
  if (copy->primary != nullptr && copy->epoch != map->epoch()) {
    copy->primary->Follow(*map, listed);
    copy->epoch = map->epoch();
    Set(id, *copy);
  } else if (copy->backup != nullptr && leads) {
    copy->backup->Promote();
    if (copy->backup->may_take_over()) TakeOver(map, partition, id, copy->backup);
  }
}

void LocalCopies::Set(uint64_t id, Copy copy) {
  MutexLock lock(mutex_);
  std::swap(copies_[id], copy);
}

void LocalCopies::Begin(const MapPtr& map, int partition, uint64_t id) {
  Set(id, {partition});
  openers_->Submit([=, this] {
    const std::shared_ptr<Engine> engine = NewEngine(*map, partition);
    const absl::Status status = engine->Open();
    if (!status.ok()) {
      MutexLock lock(mutex_);
      return failure_.Update(status);
    }
    const auto primary = std::make_shared<Primary>(context_, engine, id);
    primary->Start(*map, map->partitions(partition));
    engine->Lead(map->partitions(partition).term());
    Set(id, {partition, primary, nullptr, map->epoch()});
    context_.wake();
  });
}

void LocalCopies::TakeOver(const MapPtr& map, int partition, uint64_t id,
                           const std::shared_ptr<Backup>& backup) {
  Set(id, {partition});
  promoters_->Submit([=, this] {
    backup->Stop(/*finish=*/true);
    const auto primary = std::make_shared<Primary>(context_, backup->engine(), id);
    primary->Start(*map, map->partitions(partition));
    backup->engine()->TakeOver(map->partitions(partition).term());
    Set(id, {partition, primary, nullptr, map->epoch()});
    context_.wake();
  });
}

void LocalCopies::RetireUnlisted(const v1::ClusterMap& map) {
  const auto partition_of = [&](const Copy& copy) -> const MapPartition& {
    return copy.partition < map.partitions_size() ? map.partitions(copy.partition)
                                                  : MapPartition::default_instance();
  };
  std::vector<Copy> unlisted;
  {
    MutexLock lock(mutex_);
    std::erase_if(copies_, [&](const auto& entry) {
      const auto& [id, copy] = entry;
      const bool busy = copy.primary == nullptr && copy.backup == nullptr;
      if (busy || std::ranges::count(partition_of(copy).copies(), id, &MapCopy::id) > 0)
        return false;
      unlisted.push_back(copy);
      return true;
    });
    for (const Copy& copy : unlisted) {
      if (copy.primary != nullptr) resigned_.push_back(copy.primary);
    }
  }
  for (const Copy& copy : unlisted) {
    if (copy.backup != nullptr) {
      openers_->Submit([this, backup = copy.backup] {
        backup->Stop(/*finish=*/false);
        Retire(backup->engine());
      });
      continue;
    }
    copy.primary->Resign(partition_of(copy));
    hang_up_(*copy.primary->engine());
  }
}

void LocalCopies::Retire(std::shared_ptr<Engine> engine) {
  MutexLock lock(mutex_);
  retired_.push_back(std::move(engine));
}

void LocalCopies::FreeRetired() {
  std::vector<std::shared_ptr<Primary>> done;
  {
    MutexLock lock(mutex_);
    std::erase_if(resigned_, [&](const std::shared_ptr<Primary>& primary) {
      return primary->has_handed_over() && done.emplace_back(primary);
    });
    for (std::shared_ptr<Engine>& engine : retired_) {
      if (engine.use_count() > 1) continue;
      openers_->Submit([last = std::move(engine)]() mutable { last = nullptr; });
    }
    std::erase(retired_, nullptr);
  }
  for (const std::shared_ptr<Primary>& primary : done) {
    primary->Close();
    Retire(primary->engine());
  }
}

// One at a time, since a copy takes memory on both servers, and a share of the network.
void LocalCopies::StartNextCopy() {
  if (copying_) return;
  std::optional<Primary::WantedCopy> next;
  std::shared_ptr<Engine> engine;
  MutexLock lock(mutex_);
  for (const auto& [id, copy] : copies_) {
    if (copy.primary == nullptr) continue;
    for (const Primary::WantedCopy& wanted : copy.primary->WantedCopies()) {
      if (next && next->urgency <= wanted.urgency) continue;
      next = wanted;
      engine = copy.primary->engine();
    }
  }
  if (!next) return;
  copying_ = true;
  copier_->Submit([this, link = next->link, engine] {
    link->SendCopy(*engine);
    copying_ = false;
    if (!link->status().awaits_copy) context_.wake();
  });
}

bool LocalCopies::IsSettled(uint64_t epoch) const {
  MutexLock lock(mutex_);
  return settled_epoch_ >= epoch;
}

void LocalCopies::Close() {
  promoters_.reset();
  openers_.reset();
  std::map<uint64_t, Copy> copies;
  std::vector<std::shared_ptr<Primary>> primaries;
  {
    MutexLock lock(mutex_);
    copies.swap(copies_);
    primaries.swap(resigned_);
  }
  for (const auto& [id, copy] : copies) {
    if (copy.primary != nullptr) {
      primaries.push_back(copy.primary);
      const absl::Status of_job = copy.primary->engine()->job_failure();
      MutexLock lock(mutex_);
      failure_.Update(of_job);
    }
    if (copy.backup == nullptr) continue;
    copy.backup->Stop(/*finish=*/false);
    Retire(copy.backup->engine());
  }
  for (const std::shared_ptr<Primary>& primary : primaries) {
    primary->Close();
    Retire(primary->engine());
  }
  copier_.reset();
}

absl::StatusOr<std::shared_ptr<Engine>> LocalCopies::FindPrimary(int partition) const {
  MutexLock lock(mutex_);
  if (!failure_.ok()) return Unavailable(failure_.message());
  for (const auto& [id, copy] : copies_) {
    if (copy.partition != partition || copy.primary == nullptr) continue;
    if (copy.primary->is_ready()) return copy.primary->engine();
    return Unavailable("it waits for the first backup of partition ", partition);
  }
  return Unavailable("it does not serve partition ", partition, " now");
}

std::shared_ptr<Backup> LocalCopies::FindBackup(uint64_t copy) const {
  MutexLock lock(mutex_);
  const auto found = copies_.find(copy);
  return found != copies_.end() ? found->second.backup : nullptr;
}

std::vector<std::shared_ptr<Engine>> LocalCopies::Primaries() const {
  std::vector<std::shared_ptr<Engine>> engines;
  MutexLock lock(mutex_);
  for (const auto& [id, copy] : copies_) {
    if (copy.primary != nullptr) engines.push_back(copy.primary->engine());
  }
  std::ranges::sort(engines, {}, [](const auto& engine) { return engine->options().server_index; });
  return engines;
}

planner::BackupReports LocalCopies::Report(absl::Duration patience) const {
  MutexLock lock(mutex_);
  planner::BackupReports reports = {.lost = lost_};
  for (const auto& [id, copy] : copies_) {
    if (copy.primary != nullptr) copy.primary->Report(patience, reports);
  }
  return reports;
}

absl::Status LocalCopies::failure() const {
  MutexLock lock(mutex_);
  return failure_;
}

}  // namespace sluice
