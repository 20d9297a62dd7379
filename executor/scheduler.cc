#include "executor/scheduler.h"

namespace sluice::executor {

Scheduler::Scheduler(const Graph& graph, int places, int threads, Step step)
    : graph_(graph),
      places_(places),
      step_(std::move(step)),
      joint_(graph.size()),
      dependencies_(static_cast<size_t>(graph.size()) * places),
      pool_(threads - 1) {
  for (int op = 0; op < graph.size(); ++op) {
    joint_[op] = graph.op(op).joint;
    int count = 0;
    for (const int before : graph.predecessors()[op]) count += joint_[op] ? TasksOf(before) : 1;
    for (int place = 0; place < TasksOf(op); ++place) {
      if (count == 0) roots_.push_back({op, place});
      dependencies_[IndexOf({op, place})] = std::max(count, 1);  // Run releases the roots.
    }
  }
}

absl::Status Scheduler::Run() {
  MutexLock lock(mutex_);
  waiting_ = dependencies_;
  error_ = absl::OkStatus();
  for (const Task task : roots_) Release(task);
  while (true) {
    Drain();
    if (unfinished_ == 0) return error_;
    run_thread_idle_ = true;
    wake_run_thread_.Wait(mutex_);
    run_thread_idle_ = false;
  }
}

void Scheduler::Resume(Task task) {
  MutexLock lock(mutex_);
  if (CountResumeEvent(task)) WakeWorkers();
}

void Scheduler::Drain() {
  while (!ready_.empty()) {
    const Task task = ready_.front();
    ready_.pop_front();
    const bool started = waiting_[IndexOf(task)] < 0;
    if (!started && !error_.ok()) {
      Finish(task, absl::OkStatus());
      continue;
    }
    WakeWorkers();
    mutex_.unlock();
    std::optional<absl::Status> result = step_(task);
    mutex_.lock();
    if (result.has_value()) {
      Finish(task, *std::move(result));
    } else {
      CountResumeEvent(task);
    }
  }
}

void Scheduler::Finish(Task task, absl::Status status) {
  if (error_.ok()) error_ = std::move(status);
  if (error_.ok()) {
    for (const int next : graph_.successors()[task.op]) {
      if (joint_[task.op] || joint_[next]) {
        for (int place = 0; place < TasksOf(next); ++place) Release({next, place});
      } else {
        Release({next, task.place});
      }
    }
  }
  if (--unfinished_ == 0) wake_run_thread_.NotifyOne();
}

// Joint ops go first, so that communication starts as early as it can.
void Scheduler::Release(Task task) {
  if (--waiting_[IndexOf(task)] > 0) return;
  ++unfinished_;
  if (joint_[task.op]) {
    ready_.push_front(task);
  } else {
    ready_.push_back(task);
  }
}

// A deferred task is ready again after two events, in either order: its step has returned, and
// Resume was called. Each lowers the task's count in `waiting_`, which is zero when it starts, so
// an even count means that both have happened. Returns whether this call was the second.
bool Scheduler::CountResumeEvent(Task task) {
  if (--waiting_[IndexOf(task)] % 2 != 0) return false;
  ready_.push_front(task);
  return true;
}

// Wakes one thread for each ready task that no thread is already waking up for.
void Scheduler::WakeWorkers() {
  int unclaimed = static_cast<int>(ready_.size()) - waking_;
  if (unclaimed > 0 && run_thread_idle_) {
    run_thread_idle_ = false;
    wake_run_thread_.NotifyOne();
    --unclaimed;
  }
  for (; unclaimed > 0 && helpers_ < pool_.size(); --unclaimed) {
    ++helpers_;
    ++waking_;
    pool_.Submit([this] {
      MutexLock lock(mutex_);
      --waking_;
      Drain();
      --helpers_;
    });
  }
}

}  // namespace sluice::executor
