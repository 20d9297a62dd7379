#include "server/workers.h"

#include <optional>

namespace sluice {
namespace {

// What is left of Arrival::kBytes, while a request is arriving on this thread.
thread_local std::optional<uint64_t> arrival_bytes;
thread_local const Workers* owner_of_thread = nullptr;

int LongOnParameters(Work work) { return work.locks_parameters && !work.is_short() ? 1 : 0; }

}  // namespace

bool Backlog::Add(Work work) {
  MutexLock lock(mutex_);
  if (closed_) return false;
  ++tasks_;
  long_on_parameters_ += LongOnParameters(work);
  return true;
}

void Backlog::Remove(Work work) {
  MutexLock lock(mutex_);
  long_on_parameters_ -= LongOnParameters(work);
  if (--tasks_ == 0) emptied_.NotifyAll();
}

void Backlog::AwaitEmpty() {
  MutexLock lock(mutex_);
  while (tasks_ > 0) emptied_.Wait(mutex_);
}

void Backlog::Close() {
  MutexLock lock(mutex_);
  while (tasks_ > 0) emptied_.Wait(mutex_);
  closed_ = true;
}

Workers::Arrival::Arrival() : outermost_(!arrival_bytes) {
  if (outermost_) arrival_bytes = kBytes;
}

Workers::Arrival::~Arrival() {
  if (outermost_) arrival_bytes.reset();
}

bool Workers::TakeIfShort(Work work) const {
  if (!work.is_short()) return false;
  if (owner_of_thread != nullptr) return true;
  if (!arrival_bytes || *arrival_bytes < work.bytes) return false;
  if (work.locks_parameters && backlog_.blocks_parameters()) return false;
  *arrival_bytes -= work.bytes;
  return true;
}

void Workers::RunOnWorker(Work work, std::function<void()> task) {
  if (owner_of_thread != this) return Post(work, std::move(task));
  const Backlog::Entry entry(backlog_, work);
  task();
}

void Workers::Post(Work work, std::function<void()> task) {
  if (!backlog_.Add(work)) return;
  threads_.Submit([this, work, task = std::move(task)]() mutable {
    owner_of_thread = this;
    // The task is destroyed first, since what it holds may go once the backlog is empty.
    std::exchange(task, nullptr)();
    backlog_.Remove(work);
  });
}

}  // namespace sluice
