#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "core/thread/mutex.h"
#include "core/thread/thread_pool.h"
#include "executor/graph.h"

namespace sluice::executor {

// An op on one place. A joint op has a single task, with place 0.
struct Task {
  int op;
  int place;
};

// Runs each task of a graph once those before it have finished.
//
// The thread that calls Run works too, and a thread that finishes a task goes on with the next. So
// a chain of ops wakes nobody: pool threads join only while more tasks are ready than threads work.
class Scheduler {
 public:
  // Runs a task. Returns its result, or nothing if the task is deferred, and is to be run again
  // after Resume.
  using Step = std::function<std::optional<absl::Status>(Task)>;

  Scheduler(const Graph& graph, int places, int threads, Step step);

  // After the first error no task starts. Returns that error once every started task has finished.
  absl::Status Run();

  // Makes a deferred task ready again. Any thread may call it, even before the step that deferred
  // the task has returned.
  void Resume(Task task);

 private:
  int IndexOf(Task task) const { return task.op * places_ + task.place; }
  int TasksOf(int op) const { return joint_[op] ? 1 : places_; }

  void Drain() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Finish(Task task, absl::Status status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(Task task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool CountResumeEvent(Task task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void WakeWorkers() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Graph& graph_;
  const int places_;
  const Step step_;
  std::vector<bool> joint_;
  std::vector<int> dependencies_;  // By IndexOf.
  std::vector<Task> roots_;

  Mutex mutex_;
  CondVar wake_run_thread_;
  // For a task that has not started, the number of its unfinished dependencies. For one that has,
  // see CountResumeEvent.
  std::vector<int> waiting_ ABSL_GUARDED_BY(mutex_);
  std::deque<Task> ready_ ABSL_GUARDED_BY(mutex_);
  int unfinished_ ABSL_GUARDED_BY(mutex_) = 0;  // Ready, running or deferred.
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  bool run_thread_idle_ ABSL_GUARDED_BY(mutex_) = false;
  int helpers_ ABSL_GUARDED_BY(mutex_) = 0;  // Pool threads asked to work.
  int waking_ ABSL_GUARDED_BY(mutex_) = 0;   // Those of them that have not begun.

  // This is the last member, so that its threads stop before the others are destroyed.
  ThreadPool pool_;
};

}  // namespace sluice::executor
