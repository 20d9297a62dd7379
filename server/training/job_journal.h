#pragma once

#include <optional>

#include "server/training/job_state.h"

// Describes a job's pushes and steps to a partition's backups. All of this does nothing, or gives
// nothing, except on a primary.
//
// A push that ends a synchronous step is answered only after that step, and its trainer sends it
// again to a new primary. So backups get just the step's sum. They get a trainer's own gradients
// only when the trainer learns, before the step, that those have been taken.
namespace sluice {

// The call has added to its trainer's share of a synchronous step.
void JournalPush(JobState& job, const Call& call, Share& share)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(job.mutex);
// Writes what the backups lack of that trainer's share, if it has one.
void JournalShare(JobState& job, int rank) ABSL_EXCLUSIVE_LOCKS_REQUIRED(job.mutex);

// These leave out the gradients, which the Applier adds.

// For the step that the shares make up.
std::optional<v1::JournalEntry> EntryOfStep(JobState& job, uint64_t step)
    ABSL_EXCLUSIVE_LOCKS_REQUIRED(job.mutex);
// For a push that applies by itself.
std::optional<v1::JournalEntry> EntryOfPush(const JobState& job, const Call& call);

}  // namespace sluice
