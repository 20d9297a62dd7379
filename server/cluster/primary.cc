#include "server/cluster/primary.h"

#include <algorithm>

#include "core/status.h"

namespace sluice {
namespace {

// In failover timeouts. No client is served meanwhile, so a handover that takes longer than this
// gives up the other backups.
constexpr int kLongestHandover = 10;

absl::Duration PauseAfterFailures(uint32_t failures) {
  return failures == 0 ? absl::ZeroDuration() : absl::Milliseconds(125 << std::min(failures, 8U));
}

}  // namespace

void Primary::Start(const v1::ClusterMap& map, const MapPartition& partition) {
  Follow(map, partition);
  MutexLock lock(mutex_);
  for (auto& [id, backup] : backups_) backup.is_first = partition.origin() == copy_;
}

void Primary::Follow(const v1::ClusterMap& map, const MapPartition& partition) {
  std::map<uint64_t, Backup> known;
  {
    MutexLock lock(mutex_);
    known = backups_;
  }
  std::map<uint64_t, Backup> added;
  for (const MapCopy& copy : partition.copies()) {
    const MapServer* server = FindServer(map, copy.server());
    if (copy.id() == copy_ || known.erase(copy.id()) > 0 || server == nullptr) continue;
    BackupLink::Options options = {.address = server->address(),
                                   .on_progress = [weak = weak_from_this()] {
                                     if (const auto self = weak.lock()) self->Refresh();
                                   }};
    options.feed.set_cluster(map.id());
    options.feed.set_copy(copy.id());
    options.feed.set_term(partition.term());
    const Backup& backup =
        added[copy.id()] = {std::make_shared<BackupLink>(context_, std::move(options)),
                            server->id() == context_.server_id};
    if (copy.in_sync()) backup.link->Inherit(engine_->journal());
  }
  bool has_backups = false;
  {
    MutexLock lock(mutex_);
    for (const auto& [id, backup] : known) backups_.erase(id);
    backups_.insert(added.begin(), added.end());
    for (const MapCopy& copy : partition.copies()) {
      const auto backup = backups_.find(copy.id());
      if (backup != backups_.end()) backup->second.in_sync = copy.in_sync();
    }
    if (!added.empty()) next_copy_ = After(PauseAfterFailures(partition.failures()));
    has_backups = !backups_.empty();
  }
  engine_->journal().set_listener(has_backups ? std::bind_front(&Primary::OnRecord, this)
                                              : Journal::Listener());
  for (const auto& [id, backup] : known) backup.link->Close();
  for (const auto& [id, backup] : added) backup.link->Start();
  Refresh();
}

void Primary::OnRecord(const RecordPtr& record) {
  MutexLock lock(mutex_);
  for (const auto& [id, backup] : backups_) backup.link->Send(record);
}

void Primary::Refresh() {
  std::shared_ptr<BackupLink> successor;
  {
    MutexLock lock(mutex_);
    uint64_t limit = AnswerGate::kEverything;
    Deadline lease = Deadline::max();
    std::vector<std::pair<Backup*, uint64_t>> holding;
    for (auto& [id, backup] : backups_) {
      const BackupLink::Status status = backup.link->status();
      limit = std::min(limit, status.limit);
      lease = std::min(lease, status.lease);
      if (status.holds_answers && !backup.caught_up) holding.emplace_back(&backup, status.applied);
    }
    engine_->gate().Set(limit, lease);
    for (const auto& [backup, applied] : holding) {
      // Any answer that has left without this backup did so before the gate was set.
      if (!backup->caught_up_at) backup->caught_up_at = engine_->journal().position();
      backup->caught_up = applied >= *backup->caught_up_at;
      if (backup->caught_up) context_.wake();
    }
    successor = AdvanceHandover();
  }
  engine_->gate().Release();
  if (successor != nullptr) successor->Release();
}

bool Primary::is_ready() const {
  MutexLock lock(mutex_);
  return std::ranges::none_of(
      backups_, [](const auto& entry) { return entry.second.is_first && !entry.second.in_sync; });
}

void Primary::Report(absl::Duration patience, planner::BackupReports& reports) const {
  MutexLock lock(mutex_);
  for (const auto& [id, backup] : backups_) {
    const BackupLink::Status status = backup.link->status();
    if (!status.failure.ok() || status.silence > patience) {
      reports.failed[id] =
          absl::IsAborted(status.failure) ? "" : std::string(status.failure.message());
    } else if (backup.caught_up) {
      reports.caught_up.insert(id);
    }
  }
}

std::vector<Primary::WantedCopy> Primary::WantedCopies() const {
  std::vector<WantedCopy> wanted;
  MutexLock lock(mutex_);
  if (Clock::now() < next_copy_) return wanted;
  const bool has_backup = std::ranges::any_of(
      backups_, [](const auto& entry) { return entry.second.caught_up && !entry.second.is_local; });
  for (const auto& [id, backup] : backups_) {
    if (backup.link->status().awaits_copy)
      wanted.push_back({backup.link, backup.is_local ? 2 : has_backup ? 1 : 0});
  }
  return wanted;
}

void Primary::Resign(const MapPartition& partition) {
  engine_->Resign();
  engine_->journal().set_listener(nullptr);
  std::vector<std::shared_ptr<BackupLink>> unwanted;
  std::shared_ptr<BackupLink> successor;
  {
    MutexLock lock(mutex_);
    std::erase_if(backups_, [&](const auto& entry) {
      const bool stays = std::ranges::count(partition.copies(), entry.first, &MapCopy::id) > 0;
      if (!stays) unwanted.push_back(entry.second.link);
      return !stays;
    });
    successor_ = partition.copies().empty() ? 0 : partition.copies(0).id();
    if (backups_.contains(*successor_)) successor = backups_[*successor_].link;
    handover_ends_ = After(kLongestHandover * context_.options.failover_timeout);
  }
  for (const std::shared_ptr<BackupLink>& link : unwanted) link->Close();
  if (successor != nullptr) successor->BeginHandover();
  Refresh();
}

// The successor can keep the other backups only if they have all that it has.
std::shared_ptr<BackupLink> Primary::AdvanceHandover() {
  const auto successor = backups_.find(successor_.value_or(0));
  if (successor == backups_.end()) return nullptr;
  const bool all_level = std::ranges::all_of(backups_, [&](const auto& entry) {
    const BackupLink::Status status = entry.second.link->status();
    return entry.first == successor->first || status.is_level || IsLost(status);
  });
  if (!all_level) return nullptr;
  successor_ = 0;
  return successor->second.link;
}

bool Primary::IsLost(const BackupLink::Status& status) const {
  return !status.is_open || !status.failure.ok() ||
         status.silence > context_.options.failover_timeout;
}

bool Primary::has_handed_over() const {
  MutexLock lock(mutex_);
  // The successor hangs up when it takes over, and the others when it calls them.
  const auto has_hung_up = [&](const auto& entry) { return IsLost(entry.second.link->status()); };
  return Clock::now() >= handover_ends_ || std::ranges::all_of(backups_, has_hung_up);
}

void Primary::Close() {
  engine_->journal().set_listener(nullptr);
  engine_->gate().Close();
  std::map<uint64_t, Backup> closed;
  {
    MutexLock lock(mutex_);
    closed.swap(backups_);
  }
  for (const auto& [id, backup] : closed) backup.link->Close();
}

}  // namespace sluice
