#include "server/replication/job_replayer.h"

#include "core/status.h"

namespace sluice {

absl::Status JobReplayer::Replay(const JournalRecord& record) {
  const v1::JournalEntry& entry = record.entry;
  if (entry.has_step()) return ReplayStep(record);
  if (entry.has_push()) return ReplayPush(record);
  if (entry.has_share()) return ReplayShare(record);
  if (entry.has_admitted()) {
    MutexLock lock(job_.mutex);
    const Caller caller = {.client = entry.admitted().client(), .rank = entry.admitted().rank()};
    return job_.AdmitInAnyRun(caller).status();
  }
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, FindTrainer(entry.left()));
  MutexLock lock(job_.mutex);
  job_.members.Leave(*trainer);
  return absl::OkStatus();
}

absl::StatusOr<Membership::Trainer*> JobReplayer::FindTrainer(int rank) {
  MutexLock lock(job_.mutex);
  const auto found = job_.members.trainers().find(rank);
  if (found == job_.members.trainers().end()) return NotFound("there is no trainer ", rank);
  return &found->second;
}

void JobReplayer::EndStepOnce(Membership::Trainer& trainer, const std::string& position) {
  if (job_.rule.trainer(trainer.rank()).steps <= job_.rule.applied())
    job_.members.EndStep(trainer, position);
}

absl::Status JobReplayer::ReplayStep(const JournalRecord& record) {
  const v1::JournalEntry::Step& step = record.entry.step();
  for (const v1::JournalEntry::Push& end : step.ends())
    RETURN_IF_ERROR(FindTrainer(end.rank()).status());
  {
    MutexLock lock(job_.mutex);
    if (step.number() != job_.rule.applied() + 1)
      return DataLoss("step ", step.number(), " follows step ", job_.rule.applied());
  }
  return applier_.Replay(UpdateKind::kOptimizerStep, record, [&] {
    MutexLock lock(job_.mutex);
    for (const v1::JournalEntry::Push& end : step.ends())
      EndStepOnce(job_.members.trainers()[end.rank()], end.position());
    job_.shares.clear();
    job_.rule.EndApply(true);
  });
}

absl::Status JobReplayer::ReplayPush(const JournalRecord& record) {
  const v1::JournalEntry::Push& push = record.entry.push();
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, FindTrainer(push.rank()));
  const auto count = [&] {
    MutexLock lock(job_.mutex);
    if (push.skipped()) return void(trainer->SkipsReplayed(push.end_step()));
    if (!trainer->closed) job_.members.Heard(*trainer);
    job_.members.CountPush(*trainer, push.end_step(), push.position());
  };
  if (!push.skipped()) return applier_.Replay(job_.kind_of_updates(), record, count);
  count();
  return absl::OkStatus();
}

absl::Status JobReplayer::ReplayShare(const JournalRecord& record) {
  const v1::JournalEntry::Share& described = record.entry.share();
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, FindTrainer(described.push().rank()));
  Share added;
  for (const auto& [name, gradient] : record.values) {
    // It may have been dropped since the push, and even declared again in another shape.
    const ParameterPtr target = variables_.FindParameter(name).value_or(nullptr);
    if (target == nullptr) continue;
    const absl::Status fits = target->parameter()->CheckOn(gradient, {.known_finite = true});
    if (!fits.ok() && !absl::IsResourceExhausted(fits)) continue;
    added.bytes += target->parameter()->BytesTouchedByUpdate(gradient);
    added.contributions.push_back({target, gradient});
  }
  MutexLock lock(job_.mutex);
  Share& share = job_.shares[trainer->rank()];
  if (!described.adds()) share = {};
  share.Append(std::move(added));
  share.journaled = share.contributions.size();
  share.samples = described.samples();
  share.vetoes = described.vetoes();
  share.ended = described.push().end_step();
  if (share.ended) EndStepOnce(*trainer, described.push().position());
  if (!share.ended && !share.vetoes && share.contributions.empty())
    job_.shares.erase(trainer->rank());
  return absl::OkStatus();
}

}  // namespace sluice
