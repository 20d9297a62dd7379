#include "server/training/job_journal.h"

namespace sluice {

void JournalPush(JobState& job, const Call& call, Share& share) {
  if (!job.journal.leads()) return;
  v1::AppliedCall& applied = *share.unjournaled.Add();
  applied.set_client(call.caller.client);
  applied.set_call(call.id);
  applied.set_pushed(true);
  if (!share.ended) JournalShare(job, call.caller.rank);
}

void JournalShare(JobState& job, int rank) {
  const auto found = job.shares.find(rank);
  if (found == job.shares.end() || found->second.unjournaled.empty()) return;
  Share& share = found->second;
  v1::JournalEntry entry;
  entry.mutable_applied()->Swap(&share.unjournaled);
  v1::JournalEntry::Share& described = *entry.mutable_share();
  described.mutable_push()->set_rank(rank);
  described.mutable_push()->set_end_step(share.ended);
  if (share.ended)
    described.mutable_push()->set_position(job.members.trainers()[rank].work.position);
  described.set_adds(share.journaled > 0);
  described.set_samples(share.samples);
  described.set_vetoes(share.vetoes);
  std::vector<NamedVariable> gradients;
  for (; share.journaled < share.contributions.size(); ++share.journaled) {
    const Contribution& one = share.contributions[share.journaled];
    gradients.push_back({one.target->name(), one.gradient});
  }
  job.journal.Write(std::move(entry), std::move(gradients));
}

std::optional<v1::JournalEntry> EntryOfStep(JobState& job, uint64_t step) {
  if (!job.journal.leads()) return std::nullopt;
  v1::JournalEntry entry;
  entry.mutable_step()->set_number(step);
  for (const auto& [rank, share] : job.shares) {
    entry.mutable_applied()->MergeFrom(share.unjournaled);
    v1::JournalEntry::Push& end = *entry.mutable_step()->add_ends();
    end.set_rank(rank);
    end.set_position(job.members.trainers()[rank].work.position);
  }
  return entry;
}

std::optional<v1::JournalEntry> EntryOfPush(const JobState& job, const Call& call) {
  if (!job.journal.leads()) return std::nullopt;
  const auto& train = std::get<TrainCommand>(call.command);
  v1::JournalEntry entry;
  AddApplied(entry, call.caller.client, call.id).set_pushed(true);
  entry.mutable_push()->set_rank(call.caller.rank);
  entry.mutable_push()->set_end_step(train.end_step);
  entry.mutable_push()->set_position(train.position);
  return entry;
}

}  // namespace sluice
