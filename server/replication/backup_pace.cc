#include "server/replication/backup_pace.h"

#include <algorithm>

namespace sluice {

void BackupPace::BeginInSync(uint64_t position) {
  loaded_ = true;
  written_ = applied_ = position;
}

void BackupPace::OnWritten(uint64_t position, uint64_t bytes) {
  written_ = position;
  if (loaded_) return;
  backlog_bytes_ += bytes;
  if (backlog_bytes_ > most_backlog_bytes_) copying_limit_ = std::min(copying_limit_, position);
}

void BackupPace::OnApplied(uint64_t position) {
  const uint64_t behind = std::max(written_, position) - position;
  if (loaded_) {
    lead_ -= std::min(lead_, position - std::min(position, applied_));
  } else {
    lead_ = UINT64_MAX;
  }
  lead_ = std::min(lead_, 2 * behind);
  applied_ = std::max(applied_, position);
  loaded_ = true;
}

uint64_t BackupPace::limit() const { return loaded_ ? applied_ + lead_ / 2 : copying_limit_; }

}  // namespace sluice
