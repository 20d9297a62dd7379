#include "collective/failure/watchdog.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

#include "collective/failure/heartbeat_transport.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::collective {

absl::StatusOr<std::unique_ptr<Watchdog>> Watchdog::Start(
    int rank, std::unique_ptr<HeartbeatTransport> heartbeats) {
  Descriptor wake_fd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (wake_fd.get() < 0) return ResourceExhausted("out of file descriptors; raise ulimit -n");
  return std::unique_ptr<Watchdog>(new Watchdog(rank, std::move(heartbeats), std::move(wake_fd)));
}

Watchdog::Watchdog(int rank, std::unique_ptr<HeartbeatTransport> heartbeats, Descriptor wake_fd)
    : rank_(rank), heartbeats_(std::move(heartbeats)), wake_fd_(std::move(wake_fd)) {
  thread_ = std::thread([this] { Run(); });
}

Watchdog::~Watchdog() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
    WakeThread();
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
    WakeThread();
  }
  return started_;
}

absl::Status Watchdog::AwaitStarted(uint64_t call) {
  const MutexLock lock(mutex_);
  awaits_started_ = call;
  WakeThread();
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
  WakeThread();
  while (status_.ok() && all_finished_ < call) {
    if (changed_.WaitUntil(mutex_, deadline)) continue;
    NoteLocalError(call,
                   DeadlineExceeded("rank ", rank_, " waited too long for the others to finish ",
                                    NameCall(call)));
    deadline = After(absl::InfiniteDuration());
  }
  return all_finished_ < call ? status_ : absl::OkStatus();
}

void Watchdog::Report(uint64_t call, const absl::Status& error) {
  const MutexLock lock(mutex_);
  NoteLocalError(call, call == 0 ? error : Annotate(error, "rank ", rank_, ", ", NameCall(call)));
}

absl::Status Watchdog::Fail(uint64_t call, const absl::Status& error) {
  Report(call, error);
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

void Watchdog::WakeThread() {
  if (!std::exchange(urgent_, true)) eventfd_write(wake_fd_.get(), 1);
}

void Watchdog::NoteLocalError(uint64_t call, const absl::Status& error) {
  if (!local_error_.ok()) return;
  local_error_ = error;
  local_error_call_ = call;
  WakeThread();
}

void Watchdog::CheckDeadlines() {
  const Clock::time_point now = Clock::now();
  for (const Call& call : calls_) {
    if (now < call.deadline) continue;
    return NoteLocalError(
        call.number,
        DeadlineExceeded("rank ", rank_, ", ", NameCall(call.number), ": ", call.description,
                         " did not finish in ", FormatSeconds(call.timeout)));
  }
}

void Watchdog::Run() {
  while (Exchange()) Sleep();
  heartbeats_.reset();
  std::vector<std::function<void()>> interrupts;
  {
    const MutexLock lock(mutex_);
    if (!status_.ok()) interrupts.swap(interrupts_);
  }
  for (const std::function<void()>& interrupt : interrupts) interrupt();
}

bool Watchdog::Exchange() {
  Heartbeat heartbeat;
  bool urgent = false;
  bool stopping = false;
  {
    const MutexLock lock(mutex_);
    CheckDeadlines();
    urgent = std::exchange(urgent_, false);
    stopping = stopping_;
    heartbeat.set_rank(rank_);
    heartbeat.set_started(started_);
    heartbeat.set_finished(started_ - calls_.size());
    if (!calls_.empty()) (*heartbeat.mutable_calls())[started_] = calls_.back().description;
    for (Call& call : announcements_) {
      (*heartbeat.mutable_calls())[call.number] = std::move(call.description);
    }
    announcements_.clear();
    heartbeat.set_awaits_started(awaits_started_);
    heartbeat.set_awaits_finished(awaits_finished_);
    if (!local_error_.ok()) *heartbeat.mutable_trouble() = MakeFailure(local_error_);
    heartbeat.set_trouble_call(local_error_call_);
    heartbeat.set_leaving(leaving_);
  }
  const RingStatus ring_status = heartbeats_->Exchange(heartbeat, urgent);

  const MutexLock lock(mutex_);
  all_started_ = std::max(all_started_, ring_status.all_started());
  all_finished_ = std::max(all_finished_, ring_status.all_finished());
  if (ring_status.has_verdict()) {
    const RingFailure& failure = ring_status.verdict();
    status_ = {static_cast<absl::StatusCode>(std::max(failure.code(), 1)), failure.message()};
    lost_ranks_.assign(failure.lost_ranks().begin(), failure.lost_ranks().end());
  }
  changed_.NotifyAll();
  return status_.ok() && !stopping;
}

void Watchdog::Sleep() {
  std::vector<pollfd> events = {{wake_fd_.get(), POLLIN, 0}};
  const absl::Duration left = Until(heartbeats_->Prepare(events));
  poll(events.data(), events.size(),
       static_cast<int>(std::max<int64_t>(absl::ToInt64Milliseconds(left) + 1, 0)));
  eventfd_t count = 0;
  eventfd_read(wake_fd_.get(), &count);
}

}  // namespace sluice::collective
