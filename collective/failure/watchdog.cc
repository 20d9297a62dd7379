#include "collective/failure/watchdog.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "collective/failure/liaison.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::collective {

absl::StatusOr<std::unique_ptr<Watchdog>> Watchdog::Start(int rank,
                                                          std::unique_ptr<Liaison> liaison) {
  Descriptor bell(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (bell.get() < 0) return ResourceExhausted("out of file descriptors; raise ulimit -n");
  return std::unique_ptr<Watchdog>(new Watchdog(rank, std::move(liaison), std::move(bell)));
}

Watchdog::Watchdog(int rank, std::unique_ptr<Liaison> liaison, Descriptor bell)
    : rank_(rank), liaison_(std::move(liaison)), bell_(std::move(bell)) {
  thread_ = std::thread([this] { Run(); });
}

Watchdog::~Watchdog() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    Hurry();
  }
  thread_.join();
}

absl::StatusOr<uint64_t> Watchdog::Begin(std::string description, absl::Duration timeout,
                                         bool announce) {
  const MutexLock lock(mutex_);
  RETURN_IF_ERROR(status_);
  calls_.push_back({++started_, std::move(description), timeout, After(timeout)});
  if (announce) {
    announcements_.push_back(calls_.back());
    awaits_started_ = started_;
    Hurry();
  }
  return started_;
}

absl::Status Watchdog::AwaitStarted(uint64_t call) {
  const MutexLock lock(mutex_);
  awaits_started_ = call;
  Hurry();
  while (status_.ok() && all_started_ < call) changed_.Wait(mutex_);
  return all_started_ < call ? status_ : absl::OkStatus();
}

bool Watchdog::Agreed(uint64_t call) const {
  const MutexLock lock(mutex_);
  return call <= all_started_;
}

void Watchdog::Finish(uint64_t call) {
  const MutexLock lock(mutex_);
  while (!calls_.empty() && calls_.front().number <= call) calls_.pop_front();
}

absl::Status Watchdog::AwaitFinished(uint64_t call, Deadline deadline) {
  const MutexLock lock(mutex_);
  awaits_finished_ = call;
  Hurry();
  while (status_.ok() && all_finished_ < call) {
    if (changed_.WaitUntil(mutex_, deadline)) continue;
    NoteTrouble(call, DeadlineExceeded("rank ", rank_, " waited too long for the others to finish ",
                                       NameCall(call)));
    deadline = After(absl::InfiniteDuration());
  }
  return all_finished_ < call ? status_ : absl::OkStatus();
}

void Watchdog::Report(uint64_t call, const absl::Status& trouble) {
  const MutexLock lock(mutex_);
  NoteTrouble(call, call == 0 ? trouble : Annotate(trouble, "rank ", rank_, ", ", NameCall(call)));
}

absl::Status Watchdog::Fail(uint64_t call, const absl::Status& trouble) {
  Report(call, trouble);
  const MutexLock lock(mutex_);
  while (status_.ok()) changed_.Wait(mutex_);
  return status_;
}

void Watchdog::OnFailure(std::function<void()> interrupt) {
  {
    const MutexLock lock(mutex_);
    if (status_.ok()) return interrupts_.push_back(std::move(interrupt));
  }
  interrupt();
}

void Watchdog::Leave(Deadline deadline) {
  uint64_t last = 0;
  {
    const MutexLock lock(mutex_);
    leaving_ = true;
    last = started_;
  }
  AwaitFinished(last, deadline).IgnoreError();
}

absl::Status Watchdog::status() const {
  const MutexLock lock(mutex_);
  return status_;
}

std::vector<int> Watchdog::lost_ranks() const {
  const MutexLock lock(mutex_);
  return lost_ranks_;
}

void Watchdog::Hurry() {
  if (!std::exchange(urgent_, true)) eventfd_write(bell_.get(), 1);
}

void Watchdog::NoteTrouble(uint64_t call, const absl::Status& trouble) {
  if (!trouble_.ok()) return;
  trouble_ = trouble;
  trouble_call_ = call;
  Hurry();
}

void Watchdog::CheckDeadlines() {
  const Clock::time_point now = Clock::now();
  for (const Call& call : calls_) {
    if (now < call.deadline) continue;
    return NoteTrouble(call.number, DeadlineExceeded("rank ", rank_, ", ", NameCall(call.number),
                                                     ": ", call.description, " did not finish in ",
                                                     FormatSeconds(call.timeout)));
  }
}

void Watchdog::Run() {
  while (Exchange()) Sleep();
  liaison_.reset();
  std::vector<std::function<void()>> interrupts;
  {
    const MutexLock lock(mutex_);
    if (!status_.ok()) interrupts.swap(interrupts_);
  }
  for (const std::function<void()>& interrupt : interrupts) interrupt();
}

bool Watchdog::Exchange() {
  v1::Pulse pulse;
  bool urgent = false;
  bool stopping = false;
  {
    const MutexLock lock(mutex_);
    CheckDeadlines();
    urgent = std::exchange(urgent_, false);
    stopping = stopping_;
    pulse.set_rank(rank_);
    pulse.set_started(started_);
    pulse.set_finished(started_ - calls_.size());
    if (!calls_.empty()) (*pulse.mutable_calls())[started_] = calls_.back().description;
    for (Call& call : announcements_) {
      (*pulse.mutable_calls())[call.number] = std::move(call.description);
    }
    announcements_.clear();
    pulse.set_awaits_started(awaits_started_);
    pulse.set_awaits_finished(awaits_finished_);
    if (!trouble_.ok()) *pulse.mutable_trouble() = MakeVerdict(trouble_);
    pulse.set_trouble_call(trouble_call_);
    pulse.set_leaving(leaving_);
  }
  const v1::Ruling ruling = liaison_->Exchange(pulse, urgent);

  const MutexLock lock(mutex_);
  all_started_ = std::max(all_started_, ruling.all_started());
  all_finished_ = std::max(all_finished_, ruling.all_finished());
  if (ruling.has_verdict()) {
    const v1::Verdict& verdict = ruling.verdict();
    status_ = {static_cast<absl::StatusCode>(std::max(verdict.code(), 1)), verdict.message()};
    lost_ranks_.assign(verdict.lost_ranks().begin(), verdict.lost_ranks().end());
  }
  changed_.NotifyAll();
  return status_.ok() && !stopping;
}

void Watchdog::Sleep() {
  std::vector<pollfd> events = {{bell_.get(), POLLIN, 0}};
  const absl::Duration left = Until(liaison_->Prepare(events));
  poll(events.data(), events.size(),
       static_cast<int>(std::max<int64_t>(absl::ToInt64Milliseconds(left) + 1, 0)));
  eventfd_t count = 0;
  eventfd_read(bell_.get(), &count);
}

}  // namespace sluice::collective
