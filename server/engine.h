#pragma once

#include <shared_mutex>
#include <span>
#include <vector>

#include "core/memory/memory_budget.h"
#include "core/thread/thread_pool.h"
#include "core/thread/timer.h"
#include "server/call.h"
#include "server/monitor/telemetry.h"
#include "server/server_index.h"
#include "server/session/rendezvous.h"
#include "server/session/session_table.h"
#include "server/store/store.h"
#include "server/store/uploads.h"
#include "server/training/steps.h"
#include "server/training/training.h"
#include "sluice/server.h"

namespace sluice {

namespace checkpoint {
class CheckpointManager;
}

// Everything a server does, without the network. Requests are those of proto/sluice.proto, with
// their values beside them in host memory. Thread-safe. A reply callback runs once, on any thread,
// by the request's timeout, and must not block.
class Engine {
 public:
  static absl::Status CheckOptions(const ServerOptions& options);

  // Requires options that CheckOptions accepts.
  explicit Engine(ServerOptions options);
  ~Engine();

  // Installs the config, and restores the checkpoint. Call it before any request, if the options
  // name either.
  absl::Status Open();

  const ServerOptions& options() const { return options_; }
  // Allocate the values of requests from this.
  const MemoryBudget& budget() const { return budget_; }
  Timer& timer() { return timer_; }
  Telemetry& telemetry() { return telemetry_; }
  absl::StatusOr<std::shared_ptr<DeclaredParameter>> FindTrainable(const std::string& name) {
    return store_.FindTrainable(name);
  }

  // Runs a request that is never sent twice, in no order with others. The engine keeps the values'
  // memory, so the caller must not change it.
  void Handle(const Caller& caller, v1::Request request, std::vector<NamedVariable> values,
              ReplyCallback done);

  // Sessions, whose requests may be sent again and arrive in two steps. See SessionTable.
  absl::StatusOr<v1::Welcome> Connect(const Caller& caller, const v1::Hello& hello);
  void Heard(const Caller& caller);
  // A trainer that is `returning` closes its client, but does not leave the job.
  void Disconnect(const Caller& caller, bool for_good, bool returning = false);
  bool Announce(const Caller& caller, const v1::Request& request, ReplyCallback done);
  void Deliver(const Caller& caller, v1::Request request,
               absl::StatusOr<std::vector<NamedVariable>> values);
  void Forget(const Caller& caller, std::span<const uint64_t> calls) {
    sessions_.Forget(caller, calls);
  }

  // Stopping takes these three steps.

  // Waits, if need be, for a step that all servers of a synchronous job can save.
  void ReachCommonStep(Deadline deadline);
  // Refuses new requests and fails those that wait. Announced ones still run.
  void Drain();
  // Serves nothing more, and takes a checkpoint if anything has changed.
  absl::Status Close();
  bool draining() const { return draining_; }

  bool WaitForJob(absl::Duration timeout) { return steps_.WaitForEnd(After(timeout)); }
  absl::Status job_failure() const { return steps_.failure(); }
  v1::ServerStatus Status() const;

 private:
  void Start(const CallPtr& call);
  void Serve(const CallPtr& call);
  void AwaitTrainers(const CallPtr& call);
  absl::Status Authorise(const Call& call) const;
  absl::Status CheckSeat(const Call& call);
  absl::Status Stopping() const;
  absl::Status ExplainRestart(const v1::Hello& hello) const;
  absl::Status Fetch(Call& call);
  void Meet(const CallPtr& call);
  void Sweep(Deadline due);

  const ServerOptions options_;
  const uint64_t instance_;
  const MemoryBudget budget_;
  std::atomic<bool> draining_ = false;
  SettledIndex seat_;

  Telemetry telemetry_;
  Timer timer_;
  ThreadPool pool_;
  std::shared_mutex weights_;
  WaitQueue waiting_;
  Store store_;
  Uploads uploads_;
  Steps steps_;
  Training training_;
  Rendezvous rendezvous_;
  SessionTable sessions_;
  std::unique_ptr<checkpoint::CheckpointManager> keeper_;  // Null without checkpoints.
};

}  // namespace sluice
