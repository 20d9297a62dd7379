#pragma once

#include "server/training/job_state.h"

namespace sluice {

// Repeats on a backup what server/training/job_journal.h describes. Not thread-safe.
class JobReplayer {
 public:
  JobReplayer(JobState& job, Applier& applier, Variables& variables)
      : job_(job), applier_(applier), variables_(variables) {}

  // Takes the entry of a step, a push, a share, or a trainer that was admitted or has left.
  absl::Status Replay(const JournalRecord& record);

 private:
  absl::StatusOr<Membership::Trainer*> FindTrainer(int rank);
  absl::Status ReplayStep(const JournalRecord& record);
  absl::Status ReplayPush(const JournalRecord& record);
  absl::Status ReplayShare(const JournalRecord& record);
  void EndStepOnce(Membership::Trainer& trainer, const std::string& position)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(job_.mutex);

  JobState& job_;
  Applier& applier_;
  Variables& variables_;
};

}  // namespace sluice
