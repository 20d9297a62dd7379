#include "server/training/job_monitor.h"

#include <algorithm>

#include "core/log.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {

absl::Status JobMonitor::Heard(const Caller& caller) {
  MutexLock lock(job_.mutex);
  ASSIGN_OR_RETURN(Membership::Trainer * trainer, job_.AdmitInAnyRun(caller));
  job_.members.Heard(*trainer);
  return job_.Admit(caller).status();
}

absl::Status JobMonitor::Admit(const Caller& caller) {
  MutexLock lock(job_.mutex);
  return job_.Admit(caller).status();
}

void JobMonitor::ClientGone(uint64_t client, bool for_good) {
  {
    MutexLock lock(job_.mutex);
    Membership::Trainer* trainer = job_.members.FindClient(client);
    if (trainer == nullptr) return;
    if (for_good) job_.journal.WriteClient(client, v1::JournalEntry::Client::CLOSED);
    trainer->present = false;
    trainer->closed |= for_good;
    trainer->waiting_since.reset();
    if (for_good && !job_.rule.synchronous()) job_.members.Leave(*trainer);
    job_.changed.NotifyAll();
  }
  steps_.Advance();
}

void JobMonitor::Sweep(absl::Duration stalled) {
  {
    MutexLock lock(job_.mutex);
    for (auto& [rank, trainer] : job_.members.trainers()) {
      trainer.last_heard += absl::ToChronoNanoseconds(stalled);
      if (trainer.waiting_since) *trainer.waiting_since += absl::ToChronoNanoseconds(stalled);
    }
    if (!job_.failure.ok()) return;
    job_.failure = FindFailure();
    if (!job_.failure.ok()) LogWarning(Cat("the job failed: ", job_.failure.message()));
    job_.changed.NotifyAll();
  }
  steps_.Advance();
}

absl::Status JobMonitor::FindFailure() {
  const ServerOptions& options = job_.options;
  std::map<int, Membership::Trainer>& trainers = job_.members.trainers();
  const bool someone_lives = std::any_of(trainers.begin(), trainers.end(), [&](const auto& entry) {
    return entry.second.present && Since(entry.second.last_heard) < options.heartbeat_timeout / 2;
  });
  absl::Duration longest_wait;
  for (auto& [rank, trainer] : trainers) {
    if (trainer.waiting_since) longest_wait = std::max(longest_wait, Since(*trainer.waiting_since));
    const absl::Duration silence = Since(trainer.last_heard);
    const bool watched =
        trainer.awaited ? !job_.rule.synchronous() && someone_lives : trainer.client != 0;
    if (!trainer.active() || !watched || silence <= options.heartbeat_timeout) continue;
    const std::string dead = Cat("trainer ", rank, " has been silent for ", FormatSeconds(silence),
                                 ": it died, froze, or left without finishing");
    if (!job_.rule.synchronous()) {
      LogWarning(dead + "; going on without it");
      job_.Leave(trainer);
    } else if (job_.rule.fastest() > job_.rule.trainer(rank).steps || job_.members.any_finished() ||
               someone_lives) {
      return Unavailable("step ", job_.rule.applied() + 1, ": ", dead);
    }
  }
  if (job_.rule.applying() || job_.rule.step_is_due() || job_.rule.held() ||
      longest_wait <= options.step_timeout) {
    return absl::OkStatus();
  }
  return DeadlineExceeded(job_.ExplainWait(longest_wait).message(),
                          "; raise --step-timeout if it is only slow");
}

bool JobMonitor::WaitForEnd(Deadline deadline) {
  const ServerOptions& options = job_.options;
  MutexLock lock(job_.mutex);
  do {
    // After a job that went well, a trainer whose link broke may still want the final weights.
    const bool ended = job_.failure.ok()
                           ? job_.completed() && !job_.members.AnyPresent(options.heartbeat_timeout,
                                                                          options.step_timeout)
                           : !job_.rule.applying() && !job_.members.AnyPresent({}, {});
    if (ended) return true;
  } while (job_.changed.WaitUntil(job_.mutex, deadline));
  return false;
}

absl::Status JobMonitor::failure() const {
  MutexLock lock(job_.mutex);
  return job_.failure;
}

void JobMonitor::Report(v1::ServerStatus& status) const {
  MutexLock lock(job_.mutex);
  status.set_mode(static_cast<v1::Mode>(job_.options.mode));
  status.set_step(job_.rule.step());
  status.set_failure(std::string(job_.failure.message()));
  job_.members.Report(status);
}

}  // namespace sluice
