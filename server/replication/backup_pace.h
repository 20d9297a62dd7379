#pragma once

#include <cstdint>

#include "server/replication/answer_gate.h"

namespace sluice {

// Says how far a primary may run ahead of one backup, as a state machine over journal positions.
// Not thread-safe.
//
// While the backup's copy is on its way, the primary runs freely, up to a backlog that memory
// allows. Once the copy is loaded, the primary may answer for one more entry for every two that the
// backup applies. So the backup catches up even with a primary that is as fast, and no answer waits
// for long. From then on, none leaves without it.
class BackupPace {
 public:
  explicit BackupPace(uint64_t most_backlog_bytes) : most_backlog_bytes_(most_backlog_bytes) {}

  // For a backup that is in sync at that position.
  void BeginInSync(uint64_t position);
  // An entry that the backup has yet to apply.
  void OnWritten(uint64_t position, uint64_t bytes);
  // The backup has loaded its copy, and applied the entries up to `position`.
  void OnApplied(uint64_t position);

  // The last position for which answers may leave.
  uint64_t limit() const;
  // Whether that is no further than what the backup has applied, now and from now on.
  bool holds_answers() const { return loaded_ && lead_ == 0; }
  uint64_t applied() const { return applied_; }

 private:
  const uint64_t most_backlog_bytes_;
  uint64_t backlog_bytes_ = 0;
  uint64_t copying_limit_ = AnswerGate::kEverything;
  bool loaded_ = false;
  uint64_t written_ = 0;
  uint64_t applied_ = 0;
  // Twice the entries by which answers may be ahead of the backup.
  uint64_t lead_ = 0;
};

}  // namespace sluice
