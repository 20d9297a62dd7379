#include "server/training/job_state.h"

#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

JobState::JobState(const ServerOptions& server_options, Journal& journal_of_changes)
    : options(server_options),
      journal(journal_of_changes),
      rule(options.mode, options.trainers, options.staleness),
      members(options.trainers, rule),
      run(options.checkpoint_dir.empty() ? 1 : 0) {}

absl::StatusOr<Membership::Trainer*> JobState::Admit(const Caller& caller) {
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, AdmitInAnyRun(caller));
  if (trainer->run != 0 && trainer->run != run) return RunHasEnded();
  return trainer;
}

absl::StatusOr<Membership::Trainer*> JobState::AdmitInAnyRun(const Caller& caller) {
  bool replaced = false;
  absl::StatusOr<Membership::Trainer*> trainer = members.Admit(caller, replaced);
  if (replaced) {
    v1::JournalEntry entry;
    entry.mutable_admitted()->set_rank(caller.rank);
    entry.mutable_admitted()->set_client(caller.client);
    journal.Write(std::move(entry));
    const uint64_t earlier_run = std::exchange((*trainer)->run, 0);
    (*trainer)->repeats |= earlier_run != 0 && earlier_run == run;
    // What the earlier client left half pushed will be pushed again.
    const auto share = shares.find(caller.rank);
    if (share != shares.end() && !share->second.ended) shares.erase(share);
  }
  return trainer;
}

void JobState::Leave(Membership::Trainer& trainer) {
  v1::JournalEntry entry;
  entry.set_left(trainer.rank());
  journal.Write(std::move(entry));
  members.Leave(trainer);
}

absl::Status JobState::ExplainWait(absl::Duration waited) const {
  if (rule.held() && options.checkpoint_dir.empty()) {
    return DeadlineExceeded("the step has waited ", FormatSeconds(waited),
                            " for a client that is editing a parameter");
  }
  if (rule.held()) {
    return DeadlineExceeded("the step has waited ", FormatSeconds(waited),
                            " for a checkpoint; check the disk of ", options.checkpoint_dir);
  }
  return DeadlineExceeded("step ", rule.slowest() + 1, ": no gradient in ", FormatSeconds(waited),
                          " from ", members.Name(true));
}

absl::Status JobState::RunHasEnded() {
  return Aborted("the job has returned to a checkpoint; connect anew, and resume");
}

}  // namespace sluice
