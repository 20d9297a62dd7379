#pragma once

#include <vector>

#include "core/memory/memory_budget.h"
#include "core/thread/thread_pool.h"
#include "core/thread/timer.h"
#include "server/call.h"
#include "server/commit_point.h"
#include "server/monitor/telemetry.h"
#include "server/replication/answer_gate.h"
#include "server/replication/replayer.h"
#include "server/resources.h"
#include "server/server_index.h"
#include "server/server_options.h"
#include "server/session/client_tracker.h"
#include "server/session/rendezvous.h"
#include "server/session/session_table.h"
#include "server/store/store.h"
#include "server/training/edit_service.h"
#include "server/training/job_recovery.h"
#include "server/training/parameter_service.h"
#include "sluice/server.h"

namespace sluice {

namespace checkpoint {
class CheckpointManager;
}
struct PartitionCopy;

// Makes an engine one copy of a cluster's partition, which its options' index names.
struct PartitionIdentity {
  // ClusterMap.id.
  uint64_t cluster = 0;
  // Welcome.instance, which all copies share.
  uint64_t instance = 0;
};

// Everything a server does, without the network. It decodes each request into a command, checks
// that the caller may send it, and hands it to the class that serves it. Thread-safe.
//
// Requests are those of proto/sluice.proto, with their values beside them in host memory. A reply
// callback runs once, on any thread, and must not block. A request that waits for others ends by
// its timeout, and one that is only long, or queued behind long ones, is finished.
class Engine {
 public:
  // Requires options that CheckServerOptions accepts.
  explicit Engine(const ServerOptions& options)
      : Engine(options, std::make_shared<ServerResources>(options)) {}
  Engine(ServerOptions options, std::shared_ptr<ServerResources> resources,
         std::optional<PartitionIdentity> partition = {});
  ~Engine();

  // Installs the config, and restores the checkpoint. Call it before any request, if the options
  // name either.
  absl::Status Open();

  const ServerOptions& options() const { return options_; }
  // Allocate the values of requests from this.
  const MemoryBudget& budget() const { return budget_; }
  // What has been set aside in the budget for this request, or null. Spend it on the request's
  // values.
  PushReserver::Room RoomFor(const Caller& caller, const v1::Request& request) const {
    return request.train().gradients() > 0 ? reserver_.RoomOf(caller) : nullptr;
  }
  ClientTracker& clients() { return clients_; }
  StepStream& stream() { return stream_; }
  Timer& timer() { return timer_; }
  // For a service's own long work.
  Workers& workers() { return workers_; }
  Telemetry& telemetry() { return telemetry_; }
  absl::StatusOr<ParameterPtr> FindParameter(const std::string& name) {
    return store_.variables().FindParameter(name);
  }

  // For the config file: takes that index unless the server has one, and returns the one it has.
  ServerIndex SettleIndex(ServerIndex server) {
    index_.Settle(server);
    return index_.get();
  }

  // Runs a request that is never sent twice, in no order with others. The engine keeps the values'
  // memory, so the caller must not change it.
  void Handle(const Caller& caller, v1::Request request, std::vector<NamedVariable> values,
              ReplyCallback done);

  // A client that has connected may send a request again, and it arrives in these two steps. See
  // SessionTable.
  bool Announce(const Caller& caller, const v1::Request& request, ReplyCallback done,
                std::shared_ptr<void> memory = nullptr);
  // `known_finite` is what an ArrivingPush has found.
  void Deliver(const Caller& caller, v1::Request request,
               absl::StatusOr<std::vector<NamedVariable>> values, bool known_finite = false);

  // A partition's first primary calls Open and Lead. A backup is filled through its replayer, and
  // may then TakeOver.

  void Lead(uint64_t term) { journal().Lead(term); }
  absl::Status OpenAsBackup();
  Replayer& replayer() { return replayer_; }
  void TakeOver(uint64_t term);
  // Another server is the primary now. No answer leaves any more, and no save begins.
  void Resign();
  Journal& journal() { return commit_point_.journal(); }
  AnswerGate& gate() { return gate_; }
  absl::StatusOr<PartitionCopy> TakeCopy();

  // Stopping takes these four steps.

  // Waits, if need be, for a step that all servers of a synchronous job can save.
  void ReachCommonStep(Deadline deadline);
  // Refuses new requests and fails those that wait. Announced ones still run.
  void Drain();
  // Serves nothing more, and takes a checkpoint if anything has changed.
  absl::Status Close();
  // Waits for the timer and the workers. Once no request can arrive, no callback runs afterwards.
  void StopThreads();
  bool draining() const { return draining_; }

  // False while another process has the lock of its checkpoint folder, and while a server that
  // follows checkpoints has none.
  bool can_serve() const;
  bool WaitForJob(absl::Duration timeout) { return monitor_.WaitForEnd(After(timeout)); }
  absl::Status job_failure() const { return monitor_.failure(); }
  v1::ServerStatus Status() const;

 private:
  // A call passes through these in turn. A refusal by NewCall waits in the call's reply.
  CallPtr NewCall(const Caller& caller, v1::Request&& request,
                  absl::StatusOr<std::vector<NamedVariable>> values);
  void Start(const CallPtr& call);
  void Admit(const CallPtr& call);
  void Dispatch(const CallPtr& call);

  absl::Status Install(bool with_imports);
  checkpoint::EngineParts Parts();

  absl::Status Authorise(const Caller& caller, const OperationTraits& traits) const;
  absl::Status CheckServerList(Call& call);

  // The commands that neither the store nor one of the services serves.
  void Serve(const CallPtr& call, StatusCommand& command);
  void Serve(const CallPtr& call, FinishCommand& command);
  void Serve(const CallPtr& call, AwaitTrainersCommand& command);
  void Serve(const CallPtr& call, MeetCommand& meet);
  void Serve(const CallPtr& call, CheckpointCommand& command);
  void Serve(const CallPtr& call, ResumeCommand& resume);

  absl::Status Stopping() const;

  const ServerOptions options_;
  const std::shared_ptr<ServerResources> resources_;
  const uint64_t cluster_;
  const uint64_t instance_;
  const MemoryBudget& budget_;
  // Only a primary that was a backup can get a call that has applied elsewhere.
  std::atomic<bool> took_over_ = false;
  std::atomic<bool> draining_ = false;
  SettledIndex index_;

  Telemetry& telemetry_;
  Timer timer_;
  ThreadPool& pool_;
  Backlog backlog_;
  Workers workers_;
  WaitQueue waiting_;
  CommitPoint commit_point_;
  Store store_;

  JobState job_;
  StepStream stream_;
  Applier applier_;
  StepCoordinator steps_;
  JobMonitor monitor_;
  JobRecovery recovery_;
  PushReserver reserver_;
  ParameterService parameters_;
  EditGate edit_gate_;
  EditService edits_;

  Rendezvous rendezvous_;
  SessionTable sessions_;
  AnswerGate gate_;
  ClientTracker clients_;
  Replayer replayer_;
  std::unique_ptr<checkpoint::CheckpointManager> checkpoints_;  // Null without a folder for them.
};

}  // namespace sluice
