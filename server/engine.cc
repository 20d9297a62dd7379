#include "server/engine.h"

#include <algorithm>

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/manager.h"
#include "server/config/config.h"
#include "server/replication/partition_copy.h"

namespace sluice {
namespace {

constexpr absl::Duration kDefaultRequestTimeout = absl::Seconds(120);

absl::Status MayOnlyRead() { return PermissionDenied("this token may only read"); }

}  // namespace

Engine::Engine(ServerOptions options, std::shared_ptr<ServerResources> resources,
               std::optional<PartitionIdentity> partition)
    : options_(std::move(options)),
      resources_(std::move(resources)),
      cluster_(partition ? partition->cluster : 0),
      instance_(partition ? partition->instance : RandomId()),
      budget_(resources_->budget),
      index_({options_.server_index, options_.server_count}),
      telemetry_(resources_->telemetry),
      pool_(resources_->pool),
      workers_(ThreadsOfEachKind(options_), backlog_),
      waiting_(timer_),
      store_({{budget_, pool_, telemetry_.delta_encodings()},
              commit_point_,
              waiting_,
              workers_,
              index_,
              instance_,
              !options_.checkpoint_dir.empty(),
              [this] { return steps_.applied(); }}),
      job_(options_, commit_point_.journal()),
      stream_(job_, store_.variables(), budget_),
      applier_(options_.trainers > 0 ? ThreadsOfEachKind(options_) : 1, options_.step_timeout,
               budget_, backlog_, pool_, commit_point_, store_.variables(), telemetry_),
      steps_(job_, stream_, applier_, commit_point_, waiting_, telemetry_),
      monitor_(job_, steps_),
      recovery_(job_, steps_, waiting_, store_.variables()),
      reserver_(options_, budget_, pool_, partition ? options_.server_count : 1),
      parameters_({budget_, pool_, workers_, commit_point_, store_.variables(), applier_, steps_,
                   monitor_, reserver_, waiting_, options_.mode, options_.trainers}),
      edit_gate_(waiting_, workers_),
      edits_({{budget_, pool_, commit_point_, store_.variables(), applier_.spare()},
              steps_,
              edit_gate_,
              waiting_,
              TrainsSynchronously(options_),
              [this] { return checkpoints_ != nullptr && checkpoints_->schedule().IsDue(); },
              [this] { return recovery_.run(); }}),
      rendezvous_(timer_),
      sessions_({[this](const CallPtr& call) { Start(call); },
                 [this](Call& call) { waiting_.Cancel(call); }},
                budget_),
      clients_({options_, instance_, draining_, index_, timer_, workers_, journal(), gate_,
                sessions_, store_, monitor_, reserver_, edits_, rendezvous_,
                [this] { return checkpoints_ != nullptr ? checkpoints_->folder_id() : 0; }}),
      replayer_(Parts(), job_, monitor_, parameters_.reader(),
                [this](const Caller& caller, v1::Request request, auto values, auto done) {
                  const CallPtr call = NewCall(caller, std::move(request), std::move(values));
                  call->done = [done](const Reply& reply) { done(reply.status); };
                  call->reply.status.ok() ? Dispatch(call) : call->Finish();
                }) {
  if (partition) journal().Enable(budget_);
  if (!options_.checkpoint_dir.empty())
    checkpoints_ = std::make_unique<checkpoint::CheckpointManager>(Parts());
  clients_.StartSweeping();
}

checkpoint::EngineParts Engine::Parts() {
  return {options_, budget_,   index_,     backlog_, waiting_,   commit_point_, store_,   applier_,
          steps_,   recovery_, edit_gate_, edits_,   telemetry_, cluster_,      instance_};
}

absl::Status Engine::Install(bool with_imports) {
  if (options_.config_file.empty()) return absl::OkStatus();
  return InstallServerConfig(options_.config_file, *this, with_imports);
}

absl::Status Engine::Open() {
  if (checkpoints_ == nullptr) return Install(true);
  return checkpoints_->Open(std::bind_front(&Engine::Install, this));
}

absl::Status Engine::OpenAsBackup() {
  return checkpoints_ != nullptr ? checkpoints_->PrepareFolder() : absl::OkStatus();
}

void Engine::TakeOver(uint64_t term) {
  took_over_ = true;
  for (const uint64_t client : journal().Clients()) sessions_.Expect(client);
  if (checkpoints_ != nullptr) {
    checkpoints_->TakeOver(std::bind_front(&Engine::Install, this), replayer_.checkpoints(),
                           replayer_.restored_job(), term);
  }
  Lead(term);
  recovery_.TakeOver();
}

void Engine::Resign() {
  gate_.Close();
  if (checkpoints_ != nullptr) checkpoints_->Resign();
}

absl::StatusOr<PartitionCopy> Engine::TakeCopy() {
  return PartitionCopy::Take(Parts(), checkpoints_.get());
}

Engine::~Engine() {
  gate_.Close();
  Drain();
  edits_.ReleaseAll();
  StopThreads();
  // A restore that is under way goes through this engine, which must still be whole.
  if (checkpoints_ != nullptr) checkpoints_->StopThread();
}

void Engine::Handle(const Caller& caller, v1::Request request, std::vector<NamedVariable> values,
                    ReplyCallback done) {
  if (draining_) return done({Stopping()});
  const Workers::Arrival arrival;
  const CallPtr call = NewCall(caller, std::move(request), std::move(values));
  call->done = std::move(done);
  Start(call);
}

bool Engine::Announce(const Caller& caller, const v1::Request& request, ReplyCallback done,
                      std::shared_ptr<void> memory) {
  // This refusal comes before the payload is given memory, and has to travel.
  if (caller.read_only && TraitsOf(request).writes) {
    done({MayOnlyRead()});
    return false;
  }
  if (!journal().enabled())
    return sessions_.Announce(caller, request, std::move(done), std::move(memory));
  auto through_gate = [this, done = std::move(done)](Reply&& reply) {
    gate_.Pass(journal().position(),
               [done, reply = std::move(reply)]() mutable { done(std::move(reply)); });
  };
  return sessions_.Announce(caller, request, std::move(through_gate), std::move(memory));
}

void Engine::Deliver(const Caller& caller, v1::Request request,
                     absl::StatusOr<std::vector<NamedVariable>> values, bool known_finite) {
  const Workers::Arrival arrival;
  const CallPtr call = NewCall(caller, std::move(request), std::move(values));
  if (auto* train = std::get_if<TrainCommand>(&call->command)) train->known_finite = known_finite;
  sessions_.Deliver(call);
}

absl::Status Engine::Stopping() const {
  if (checkpoints_ == nullptr || options_.trainers == 0)
    return Unavailable("the server is stopping");
  return Aborted("the server is stopping; when it is back, connect anew and resume");
}

void Engine::ReachCommonStep(Deadline deadline) {
  if (checkpoints_ == nullptr || options_.mode != Mode::kSync || index_.get().count < 2) return;
  if (recovery_.run() != 0 && !recovery_.trainers_hold_state()) recovery_.FinishOpenStep(deadline);
}

absl::Status Engine::Close() {
  return checkpoints_ != nullptr ? checkpoints_->Close(Stopping()) : absl::OkStatus();
}

void Engine::Drain() {
  if (draining_.exchange(true)) return;
  applier_.StopWaiting();
  sessions_.Close(Stopping());
  waiting_.Close(Stopping());
  // Behind a closed gate, the clients finish their edits with the backup, which must keep them.
  if (!gate_.closed()) edits_.ReleaseAll();
  rendezvous_.Shutdown(Stopping());
}

void Engine::StopThreads() {
  timer_.Stop();
  backlog_.Close();
}

bool Engine::can_serve() const {
  return checkpoints_ == nullptr || checkpoints_->restorer().can_serve();
}

v1::ServerStatus Engine::Status() const {
  v1::ServerStatus status;
  monitor_.Report(status);
  telemetry_.Report(store_.variables(), status);
  status.set_memory_bytes(budget_.used());
  status.set_memory_limit_bytes(budget_.limit());
  status.set_waiting_requests(waiting_.size());
  const SessionTable::Usage usage = sessions_.usage();
  status.set_clients(usage.clients);
  status.set_remembered_calls(usage.calls);
  if (checkpoints_ != nullptr) checkpoints_->Report(*status.mutable_checkpoints());
  return status;
}

CallPtr Engine::NewCall(const Caller& caller, v1::Request&& request,
                        absl::StatusOr<std::vector<NamedVariable>> values) {
  auto call = std::make_shared<Call>();
  call->caller = caller;
  call->id = request.call();
  call->traits = TraitsOf(request);
  call->timeout = request.timeout_ms() == 0
                      ? kDefaultRequestTimeout
                      : absl::Milliseconds(std::min<uint64_t>(request.timeout_ms(), INT64_MAX));
  call->deadline = After(call->timeout);
  call->room = request.room();
  call->at_step = request.at_step();
  call->reply.status = [&]() -> absl::Status {
    RETURN_IF_ERROR(values.status());
    RETURN_IF_ERROR(Authorise(caller, call->traits));
    if (call->traits.journaled && journal().leads())
      call->original = std::make_unique<Call::Original>(Call::Original{request, *values});
    ASSIGN_OR_RETURN(call->command, DecodeCommand(std::move(request), *std::move(values)));
    return absl::OkStatus();
  }();
  return call;
}

absl::Status Engine::Authorise(const Caller& caller, const OperationTraits& traits) const {
  if (caller.read_only && (traits.writes || traits.needs_full_access)) return MayOnlyRead();
  if (FollowsCheckpoints(options_) && !caller.own) {
    if (traits.writes && !traits.stateless) {
      return FailedPrecondition("this server was started with --serve, and only answers reads");
    }
  } else if (traits.trains && options_.trainers == 0 && !options_.serve) {
    return FailedPrecondition("this server is a plain store; start it with --trainers to train");
  }
  if (traits.needs_checkpoints && checkpoints_ == nullptr) {
    return FailedPrecondition("this server takes no checkpoints; start it with --checkpoint-dir");
  }
  return absl::OkStatus();
}

void Engine::Start(const CallPtr& call) {
  if ((took_over_ && !journal().LeaveOutApplied(*call)) || !call->reply.status.ok())
    return call->Finish();
  if (call->at_step != 0) {
    return steps_.AwaitStep(call, [this](const CallPtr& woken) { Start(woken); });
  }
  call->RunOn(workers_, WorkOf(call->command, store_.size()), [this, call] { Admit(call); });
}

void Engine::Admit(const CallPtr& call) {
  const Caller& caller = call->caller;
  if (checkpoints_ == nullptr || caller.own || call->traits.stateless) return Dispatch(call);
  call->in_run = TrainsSynchronously(options_) && caller.rank >= 0 && caller.client != 0 &&
                 !call->traits.crosses_runs;
  // Fluid's trainers place parameters in their own way, and have their own checkpoints.
  const bool fluid_job = caller.client == 0 && options_.trainers > 0;
  checkpoints_->restorer().Admit(
      call, call->traits.writes && !fluid_job, [&] { Dispatch(call); },
      [this](const CallPtr& woken) { Start(woken); });
}

void Engine::Dispatch(const CallPtr& call) {
  absl::Status refusal = CheckServerList(*call);
  if (refusal.ok() && call->in_run) refusal = monitor_.Admit(call->caller);
  if (!refusal.ok()) return call->Finish(refusal);
  // A command goes to whichever class has a Serve for its type.
  std::visit(
      [&]<typename Typed>(Typed& command) {
        if constexpr (requires(Store & store) { store.Serve(call, command); }) {
          store_.Serve(call, command);
        } else if constexpr (requires(ParameterService & service) {
                               service.Serve(call, command);
                             }) {
          parameters_.Serve(call, command);
        } else if constexpr (requires(EditService & service) { service.Serve(call, command); }) {
          edits_.Serve(call, command);
        } else {
          Serve(call, command);
        }
      },
      call->command);
}

absl::Status Engine::CheckServerList(Call& call) {
  using enum OperationTraits::ServerList;
  const ServerIndex claimed = {call.caller.server_index, call.caller.server_count};
  if (!claimed.known()) return absl::OkStatus();
  const OperationTraits::ServerList rule = call.traits.server_list;
  const bool spreads = rule == kSpreads && claimed.count > 1;
  if (rule == kDefines || spreads) index_.Settle(claimed);
  const ServerIndex settled = index_.get();
  if (!settled.known() || settled == claimed) return absl::OkStatus();
  // A tool may look at some of a job's servers, but all of them in another order is a mistake.
  const bool needs_all = rule == kWhole || rule == kDefines || (spreads && checkpoints_ != nullptr);
  if (!needs_all && settled.count != claimed.count) return absl::OkStatus();
  call.reply.response.set_wrong_server_list(true);
  const bool may_have_imported =
      settled.count == 1 && options_.server_count == 0 && !options_.config_file.empty();
  return FailedPrecondition(
      "this client lists the server as ", claimed, ", but the job has it as ", settled,
      "; give every client the same servers in the same order",
      may_have_imported
          ? ", and a server whose config imports its --server-index and --server-count"
          : "");
}

void Engine::Serve(const CallPtr& call, StatusCommand&) {
  *call->reply.response.mutable_status() = Status();
  call->Finish();
}

void Engine::Serve(const CallPtr& call, FinishCommand&) {
  reserver_.Release(call->caller.client);
  call->Finish(steps_.Finish(*call));
}

void Engine::Serve(const CallPtr& call, AwaitTrainersCommand&) {
  steps_.AwaitTrainers(call, [this](const CallPtr& ended) {
    checkpoints_ != nullptr ? checkpoints_->schedule().SaveThenFinish(ended) : ended->Finish();
  });
}

void Engine::Serve(const CallPtr& call, MeetCommand& meet) {
  rendezvous_.Meet(meet.request, call->caller.client, call->deadline,
                   [call](absl::StatusOr<v1::MeetResponse> met) {
                     if (met.ok()) call->reply.response.mutable_meet()->Swap(&*met);
                     call->Finish(met.status());
                   });
}

void Engine::Serve(const CallPtr& call, CheckpointCommand& command) {
  checkpoints_->schedule().Serve(call, command);
}

void Engine::Serve(const CallPtr& call, ResumeCommand& resume) {
  if (checkpoints_ != nullptr) return checkpoints_->runs().Serve(call, resume);
  call->Finish(recovery_.Resume(*call, resume));
}

}  // namespace sluice
