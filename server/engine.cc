#include "server/engine.h"

#include "core/hash.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/manager.h"
#include "server/config/config.h"

namespace sluice {
namespace {

using Op = v1::Request::OpCase;

constexpr absl::Duration kSweepEvery = absl::Milliseconds(100);
constexpr absl::Duration kDefaultRequestTimeout = absl::Seconds(120);

absl::Status MayOnlyRead() { return PermissionDenied("this token may only read"); }

bool OnlyReads(const v1::Request& request) {
  switch (request.op_case()) {
    case Op::kGet:
    case Op::kList:
    case Op::kFetch:
    case Op::kFollow:
    case Op::kAwaitTrainers:
    case Op::kGetStatus:
      return true;
    case Op::kTrain: {
      const v1::Train& train = request.train();
      return train.read_only() && train.gradients() == 0 && !train.end_step();
    }
    default:
      return false;
  }
}

CallPtr NewCall(const Caller& caller, v1::Request request) {
  auto call = std::make_shared<Call>();
  call->caller = caller;
  call->timeout = request.timeout_ms() == 0
                      ? kDefaultRequestTimeout
                      : absl::Milliseconds(std::min<uint64_t>(request.timeout_ms(), INT64_MAX));
  call->deadline = After(call->timeout);
  call->request = std::move(request);
  return call;
}

}  // namespace

absl::Status Engine::CheckOptions(const ServerOptions& options) {
  if (options.trainers < 0 || options.trainers > Membership::kMaxTrainers) {
    return InvalidArgument("trainers must be between 0 and ", Membership::kMaxTrainers, ", not ",
                           options.trainers);
  }
  if (options.staleness < 0) return InvalidArgument("staleness must not be negative");
  if (options.geo_steps < 1) return InvalidArgument("geo steps must be at least 1");
  if (options.threads < 0) return InvalidArgument("threads must not be negative");
  if (options.step_timeout <= absl::ZeroDuration() ||
      options.heartbeat_timeout <= absl::ZeroDuration()) {
    return InvalidArgument("the step timeout and the heartbeat timeout must be positive");
  }
  if (options.checkpoint_every != 0 && options.checkpoint_dir.empty()) {
    return InvalidArgument("--checkpoint-every needs --checkpoint-dir");
  }
  if (options.checkpoint_keep < 1) return InvalidArgument("at least 1 checkpoint must be kept");
  if (options.server_count < 0 || options.server_count > kShards || options.server_index < 0 ||
      options.server_index >= std::max(1, options.server_count)) {
    return InvalidArgument("--server-index ", options.server_index,
                           " must be below --server-count ", options.server_count,
                           ", which is at most ", kShards);
  }
  return absl::OkStatus();
}

Engine::Engine(ServerOptions options)
    : options_(std::move(options)),
      instance_(RandomId()),
      budget_(options_.max_memory_bytes != 0 ? options_.max_memory_bytes
                                             : MemoryBudget::MachineBytes() / 5 * 4),
      seat_({options_.server_index, options_.server_count}),
      pool_((options_.threads != 0 ? options_.threads : CoreCount()) - 1),
      waiting_(timer_),
      store_(waiting_, weights_),
      steps_(options_, waiting_, store_, weights_, pool_, telemetry_),
      training_(store_, steps_, weights_, pool_, budget_),
      rendezvous_(timer_),
      sessions_({[this](const CallPtr& call) { Start(call); },
                 [this](uint64_t client, uint64_t call) { waiting_.Cancel(client, call); }}) {
  if (!options_.checkpoint_dir.empty()) {
    keeper_ = std::make_unique<checkpoint::CheckpointManager>(checkpoint::EngineParts{
        options_, budget_, weights_, waiting_, store_, uploads_, steps_, seat_, telemetry_});
  }
  Sweep(Clock::now());
}

absl::Status Engine::Open() {
  auto install = [this] {
    return options_.config_file.empty() ? absl::OkStatus()
                                        : InstallServerConfig(options_.config_file, *this);
  };
  return keeper_ != nullptr ? keeper_->Open(install) : install();
}

Engine::~Engine() {
  timer_.Stop();
  Drain();
}

void Engine::Handle(const Caller& caller, v1::Request request, std::vector<NamedVariable> values,
                    ReplyCallback done) {
  if (draining_) return done({Stopping()});
  const CallPtr call = NewCall(caller, std::move(request));
  call->values = std::move(values);
  call->done = std::move(done);
  Start(call);
}

absl::StatusOr<v1::Welcome> Engine::Connect(const Caller& caller, const v1::Hello& hello) {
  if (caller.client == 0 || caller.epoch == 0) return InvalidArgument("the client has no id");
  if (draining_) return Unavailable("the server is stopping");
  if (hello.instance() != 0 && hello.instance() != instance_) return ExplainRestart(hello);
  if (caller.rank >= 0 && options_.trainers > 0) {
    if (caller.read_only) return PermissionDenied("a read-only token cannot join as a trainer");
    RETURN_IF_ERROR(steps_.Join(caller));
  }
  ASSIGN_OR_RETURN(const bool known, sessions_.Connect(caller, {hello.unfinished().begin(),
                                                                hello.unfinished().end()}));
  v1::Welcome welcome;
  welcome.set_instance(instance_);
  welcome.set_known(known);
  if (keeper_ != nullptr) welcome.set_checkpoint_folder(keeper_->folder_id());
  welcome.set_mode(static_cast<v1::Mode>(options_.mode));
  welcome.set_trainers(options_.trainers);
  welcome.set_geo_steps(options_.geo_steps);
  welcome.set_step_timeout_ms(absl::ToInt64Milliseconds(options_.step_timeout));
  welcome.set_heartbeat_timeout_ms(absl::ToInt64Milliseconds(options_.heartbeat_timeout));
  return welcome;
}

absl::Status Engine::ExplainRestart(const v1::Hello& hello) const {
  if (hello.checkpoint_folder() == 0) {
    return DataLoss("it restarted empty, so this trainer's steps are lost; restart the job, with ",
                    "--checkpoint-dir to recover from this");
  }
  if (keeper_ == nullptr || keeper_->folder_id() != hello.checkpoint_folder()) {
    return DataLoss("it restarted without its checkpoint folder; check --checkpoint-dir, and that ",
                    "its volume is mounted");
  }
  return Aborted("it restarted from a checkpoint; connect anew, and resume");
}

void Engine::Heard(const Caller& caller) {
  sessions_.Heard(caller);
  if (caller.rank >= 0 && options_.trainers > 0) steps_.Heard(caller);
}

void Engine::Disconnect(const Caller& caller, bool for_good, bool returning) {
  sessions_.Disconnect(caller, for_good);
  if (!for_good) return;
  rendezvous_.ClientLost(caller.client);
  if (caller.rank >= 0) steps_.ClientGone(caller.client, !returning);
}

bool Engine::Announce(const Caller& caller, const v1::Request& request, ReplyCallback done) {
  // Before the payload is given memory, and has to travel.
  if (caller.read_only && !OnlyReads(request)) {
    done({MayOnlyRead()});
    return false;
  }
  return sessions_.Announce(caller, request, !OnlyReads(request), std::move(done));
}

void Engine::Deliver(const Caller& caller, v1::Request request,
                     absl::StatusOr<std::vector<NamedVariable>> values) {
  const CallPtr call = NewCall(caller, std::move(request));
  call->reply.status = values.status();
  if (values.ok()) call->values = *std::move(values);
  sessions_.Deliver(call);
}

absl::Status Engine::Stopping() const {
  if (keeper_ == nullptr || options_.trainers == 0) return Unavailable("the server is stopping");
  return Aborted("the server is stopping; when it is back, connect anew and resume");
}

void Engine::ReachCommonStep(Deadline deadline) {
  if (keeper_ == nullptr || options_.mode != Mode::kSync || seat_.get().count < 2) return;
  const Steps::RunState state = steps_.run_state();
  if (state.run != 0 && !state.trainers_hold_state) steps_.FinishOpenStep(deadline);
}

absl::Status Engine::Close() {
  return keeper_ != nullptr ? keeper_->Close(Stopping()) : absl::OkStatus();
}

void Engine::Drain() {
  if (draining_.exchange(true)) return;
  sessions_.Close(Stopping());
  waiting_.Close(Stopping());
  rendezvous_.Shutdown(Stopping());
}

v1::ServerStatus Engine::Status() const {
  v1::ServerStatus status;
  steps_.Report(status);
  telemetry_.Report(store_, status);
  status.set_memory_bytes(budget_.used());
  status.set_memory_limit_bytes(budget_.limit());
  status.set_waiting_requests(waiting_.size());
  const SessionTable::Usage usage = sessions_.usage();
  status.set_clients(usage.clients);
  status.set_remembered_calls(usage.calls);
  if (keeper_ != nullptr) keeper_->saver().Report(*status.mutable_checkpoints());
  return status;
}

void Engine::Start(const CallPtr& call) {
  if (absl::Status refusal = Authorise(*call); !refusal.ok()) return call->Finish(refusal);
  const Op op = call->request.op_case();
  Caller& caller = call->caller;
  if (keeper_ == nullptr || caller.own || op == Op::kGetStatus || op == Op::kMeet)
    return Serve(call);
  caller.in_run = options_.trainers > 0 && options_.mode == Mode::kSync && caller.rank >= 0 &&
                  caller.client != 0 && op != Op::kResume;
  // Fluid's trainers place parameters in their own way, and have their own checkpoints.
  const bool fluid_job = caller.client == 0 && options_.trainers > 0;
  keeper_->Admit(call, !OnlyReads(call->request) && !fluid_job,
                 [this](const CallPtr& admitted) { Serve(admitted); });
}

void Engine::Serve(const CallPtr& call) {
  absl::Status refusal = CheckSeat(*call);
  if (refusal.ok() && call->caller.in_run) refusal = steps_.Join(call->caller);
  if (!refusal.ok()) return call->Finish(refusal);
  switch (call->request.op_case()) {
    case Op::kPut:
      return store_.Put(call);
    case Op::kGet:
      return store_.Get(call);
    case Op::kList:
      return store_.List(call);
    case Op::kDelete:
      return store_.Delete(call);
    case Op::kPublish:
      return store_.Publish(call);
    case Op::kFollow:
      return store_.Follow(call);
    case Op::kStage:
      return call->Finish(uploads_.Stage(*call));
    case Op::kFetch:
      return call->Finish(Fetch(*call));
    case Op::kSettle:
      uploads_.Settle(call->request.settle());
      return call->Finish();
    case Op::kDeclare:
      return training_.Declare(call);
    case Op::kTrain:
      return training_.Train(call);
    case Op::kSetLearningRate:
      return call->Finish(training_.SetLearningRate(call->request.set_learning_rate()));
    case Op::kFinish:
      return call->Finish(steps_.Finish(call->caller));
    case Op::kAwaitTrainers:
      return AwaitTrainers(call);
    case Op::kGetStatus:
      *call->reply.response.mutable_status() = Status();
      return call->Finish();
    case Op::kMeet:
      return Meet(call);
    case Op::kCheckpoint:
      return keeper_->saver().Serve(call);
    case Op::kResume:
      return keeper_ != nullptr ? keeper_->Resume(call) : call->Finish(steps_.Resume(*call));
    case Op::kTrace:  // Sessions answers it.
    case Op::OP_NOT_SET:
      return call->Finish(Unimplemented("this server does not know the request; upgrade it"));
  }
}

void Engine::AwaitTrainers(const CallPtr& call) {
  steps_.AwaitTrainers(call, [this](const CallPtr& ended) {
    keeper_ != nullptr ? keeper_->saver().SaveThenFinish(ended) : ended->Finish();
  });
}

absl::Status Engine::Authorise(const Call& call) const {
  if (call.caller.read_only && !OnlyReads(call.request)) {
    return MayOnlyRead();
  }
  const Op op = call.request.op_case();
  if (options_.trainers == 0 && (op == Op::kDeclare || op == Op::kTrain || op == Op::kFinish ||
                                 op == Op::kAwaitTrainers || op == Op::kResume)) {
    return FailedPrecondition("this server is a plain store; start it with --trainers to train");
  }
  if (op == Op::kCheckpoint && keeper_ == nullptr) {
    return FailedPrecondition("this server takes no checkpoints; start it with --checkpoint-dir");
  }
  return absl::OkStatus();
}

absl::Status Engine::CheckSeat(const Call& call) {
  const ServerIndex claimed = {call.caller.server_index, call.caller.server_count};
  if (!claimed.known()) return absl::OkStatus();
  const Op op = call.request.op_case();
  const bool spreads = claimed.count > 1 && (op == Op::kPut || op == Op::kStage);
  if (op == Op::kDeclare || spreads) seat_.Settle(claimed);
  const ServerIndex settled = seat_.get();
  if (!settled.known() || settled == claimed) return absl::OkStatus();
  // A tool may look at some of a job's servers, but all of them in another order is a mistake.
  const bool needs_all = op == Op::kDeclare || op == Op::kTrain || op == Op::kResume ||
                         op == Op::kCheckpoint || (spreads && keeper_ != nullptr);
  if (!needs_all && settled.count != claimed.count) return absl::OkStatus();
  return FailedPrecondition("this client lists the server as ", claimed, ", but the job has it as ",
                            settled, "; give every client the same servers in the same order");
}

absl::Status Engine::Fetch(Call& call) {
  const v1::Fetch& fetch = call.request.fetch();
  const std::shared_lock one_step(weights_);
  call.reply.response.set_step(steps_.applied());
  for (const v1::Fetch::Part& part : fetch.parts()) {
    if (part.upload() != 0) {
      RETURN_IF_ERROR(uploads_.Read(part, fetch.since(), call.reply));
      continue;
    }
    const absl::StatusOr<std::shared_ptr<DeclaredParameter>> found =
        store_.FindTrainable(part.name());
    if (!found.ok()) return NotFound("this server has no part of ", Quote(part.name()));
    call.reply.response.add_versions((*found)->version());
    ASSIGN_OR_RETURN(Variable value, (*found)->Read());
    call.reply.values.push_back({part.name(), std::move(value)});
  }
  return absl::OkStatus();
}

void Engine::Meet(const CallPtr& call) {
  rendezvous_.Meet(call->request.meet(), call->caller.client, call->deadline,
                   [call](absl::StatusOr<v1::MeetResponse> met) {
                     if (met.ok()) call->reply.response.mutable_meet()->Swap(&*met);
                     call->Finish(met.status());
                   });
}

void Engine::Sweep(Deadline due) {
  // After this process was stopped or starved, its peers only seem silent.
  const absl::Duration late = Since(due);
  const bool stalled = late > options_.heartbeat_timeout / 4;
  steps_.Sweep(stalled ? late : absl::ZeroDuration());
  if (!stalled) {
    const SessionTable::Losses losses = sessions_.Sweep(options_.heartbeat_timeout);
    for (const uint64_t client : losses.lost) {
      rendezvous_.ClientLost(client);
      steps_.ClientGone(client, false);
    }
    for (const uint64_t client : losses.forgotten) uploads_.Orphan(client);
  }
  const Deadline next = After(kSweepEvery);
  timer_.Schedule(next, [this, next] { Sweep(next); });
}

}  // namespace sluice
