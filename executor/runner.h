#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "core/trace.h"
#include "executor/graph.h"
#include "executor/replica.h"
#include "executor/scheduler.h"
#include "sluice/executor.h"

namespace sluice::executor {

Scope PlaceScope(const Scope& scope, int place);

// Runs a program on every place, without adding ops to it. It gives each op its variables and its
// stream, and has the scheduler order them.
class Runner {
 public:
  struct Options {
    std::vector<Place> places;
    Scope scope;
    std::vector<std::string> host_variables;
    int threads = 1;
  };

  static absl::StatusOr<std::unique_ptr<Runner>> Create(Program program, const Options& options);

  Runner(Graph graph, int places, int threads);
  ~Runner();

  const Graph& graph() const { return graph_; }
  std::vector<Replica>& replicas() { return replicas_; }

  // Takes a feed for each place. Work may still be queued on GPUs afterwards, also after an error.
  absl::Status Run(const std::vector<Feed>& feeds, int64_t total_samples);
  // Waits for the work that Run left queued on GPUs.
  absl::Status Synchronize();

  // Sets where spans are recorded. Null stops the recording. Do not call it during a run.
  void set_trace(TraceRecorder* trace) { trace_ = trace; }

 private:
  class Context;
  class Call;

  std::optional<absl::Status> Step(Task task);

  const Graph graph_;
  std::vector<Replica> replicas_;
  int64_t total_samples_ = 0;
  TraceRecorder* trace_ = nullptr;
  // The calls that are waiting for an answer after OpContext::Defer, indexed by op and place.
  std::vector<std::unique_ptr<Call>> deferred_;
  Scheduler scheduler_;
};

}  // namespace sluice::executor
