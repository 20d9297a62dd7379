#include "trainer/learn/learner.h"

#include <utility>

#include "core/status.h"
#include "executor/ops/update.h"
#include "trainer/learn/position.h"

namespace sluice::trainer {
namespace {

constexpr const char* kNextIds = "next_ids";
constexpr const char* kStepNumber = "step";

// After a signal, a step may take this much longer than usual before the process exits. The step
// may be waiting for a rank that has already stopped, and giving it up loses nothing unless local
// state is still to be saved.
constexpr absl::Duration kStopGrace = absl::Milliseconds(250);
constexpr absl::Duration kStopGraceBeforeSaving = absl::Seconds(5);

const LoDTensor& IdsOf(const Feed& feed) {
  return std::get<LoDTensor>(feed.variables.front().value);
}

}  // namespace

Learner::Learner(Setup setup, Model initial, StopRequest& stop)
    : setup_(std::move(setup)),
      model_(std::move(initial)),
      stop_(stop),
      checkpoints_(!setup_.checkpoints.dir.empty()) {}

absl::Status Learner::Join() {
  if (setup_.strategy == Strategy::kAllReduce) {
    ASSIGN_OR_RETURN(
        table_, ops::LocalTable::Create(LocalTableOptions(model_.architecture, setup_.optimizer),
                                        setup_.places));
    if (setup_.starts_trained) RETURN_IF_ERROR(ImportWeights(model_.table, *table_));
  } else {
    ASSIGN_OR_RETURN(servers_, PserverClient::Join(setup_, model_));
    checkpoints_ = servers_->checkpoints;
  }
  if (dense_on_servers()) {
    steps_ = servers_->steps;
    return BuildExecutor();
  }
  RETURN_IF_ERROR(JoinGroup());
  RETURN_IF_ERROR(BuildExecutor());
  return ResumeLocalState();
}

absl::Status Learner::JoinGroup() {
  const bool several_gpus = setup_.places.size() > 1 && setup_.places.front().is_cuda();
  if (setup_.job.world == 1 && !several_gpus) return absl::OkStatus();
  const Clock::time_point start = Clock::now();
  absl::Status status = group_.Join(setup_);
  // A rank or a server that dies during the rendezvous causes errors of many kinds. So with
  // checkpoints, any early error counts as ABORTED, and the trainer tries again.
  const bool retry = !status.ok() && checkpoints_ && Since(start) < setup_.client.timeout / 2;
  return retry ? Aborted(status.message()) : status;
}

absl::Status Learner::BuildExecutor() {
  ExecutorOptions options{.places = setup_.places,
                          .loss = kLoss,
                          .host_variables = {kIds, kNextIds, kStepNumber},
                          .communicator = group_.communicator(),
                          .threads = setup_.threads};
  Program& program = options.program;
  if (table_) program.push_back(table_->Lookup(kIds, kRows));
  Append(program, ForwardProgram(model_.architecture));
  Append(program, BackwardProgram(model_.architecture));

  if (table_) {
    options.tables = {kTable};
    program.push_back(table_->Update(kStepNumber));
  } else {
    ExchangeOptions exchange{.lookups = {{kTable, kNextIds, kRows}}};
    if (dense_on_servers()) exchange.push = exchange.pull = DenseNames(model_);
    exchange.push.emplace_back(kTable);
    exchange.position = [this] { return EncodePosition(steps_ + 1, setup_.settings); };
    if (!group_.alone())
      exchange.on_start = [this](const Pending& call) { group_.CancelOnFailure(call); };
    program.push_back(ExchangeOp(servers_->client, std::move(exchange)));
  }
  if (!dense_on_servers()) {
    options.parameters = DenseNames(model_);
    options.startup = StartupProgram(model_);
    for (const std::string& name : options.parameters) {
      options.startup.push_back(ops::ZeroState(name, setup_.optimizer));
      program.push_back(ops::Update(name, setup_.optimizer, kStepNumber));
    }
  }
  ASSIGN_OR_RETURN(executor_, ParallelExecutor::Create(std::move(options)));
  return absl::OkStatus();
}

absl::Status Learner::ResumeLocalState() {
  ASSIGN_OR_RETURN(const LoDTensor first, group_.BroadcastFromRank0(TensorOfText(setup_.settings)));
  RETURN_IF_ERROR(CheckSameSettings(TextOfTensor(first), setup_.settings, setup_.job.rank));
  // Only rank 0 needs a checkpoint folder, so it tells the others whether the job takes
  // checkpoints.
  ASSIGN_OR_RETURN(const std::vector<int64_t> saves,
                   group_.AllReduceMax({checkpoints_ && setup_.job.rank == 0 ? 1 : 0}));
  checkpoints_ = saves[0] != 0;
  if (checkpoints_) {
    checkpointer_.emplace(
        setup_, group_, LocalState{model_, setup_.places, *executor_, table_ ? &*table_ : nullptr},
        servers_ ? &servers_->client : nullptr);
    ASSIGN_OR_RETURN(steps_, checkpointer_->Restore());
  }
  if (!servers_ || servers_->steps == steps_) return absl::OkStatus();
  return DataLoss("cannot resume: the servers hold the table after step ", servers_->steps,
                  " but no dense layers to go with it; restart them, with --checkpoint-dir");
}

// Each step's reply brings the next step's rows and parameters. The first step has no such reply
// before it, so this reads them.
absl::Status Learner::PullFirst(const StepInput& input) {
  for (int place = 0; place < input.feeds.size(); ++place) {
    Reads reads{.rows = {{kTable, IdsOf(input.feeds[place]), kRows}}};
    if (dense_on_servers()) reads.parameters = DenseNames(model_);
    RETURN_IF_ERROR(servers_->client.Pull(std::move(reads), executor_->scope(place)).Wait());
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Learner::Step(const StepInput& input, const StepInput* next) {
  const Clock::time_point start = Clock::now();
  stop_.SetGrace((checkpointer_ ? kStopGraceBeforeSaving : kStopGrace) + 2 * step_time_);
  if (servers_ && !has_rows_) RETURN_IF_ERROR(PullFirst(input));
  std::vector<Feed> feeds = input.feeds;
  for (size_t place = 0; place < feeds.size(); ++place) {
    std::vector<NamedVariable>& variables = feeds[place].variables;
    if (servers_) {
      variables.push_back(
          {kNextIds, next ? IdsOf(next->feeds[place]) : LoDTensor::FromVector<int64_t>({})});
    }
    if (!dense_on_servers()) {
      variables.push_back({kStepNumber, LoDTensor::FromVector<int64_t>({steps_ + 1})});
    }
  }
  has_rows_ = false;
  ASSIGN_OR_RETURN(const auto fetched, executor_->Run(feeds, {kLoss}, {input.global_rows}));
  has_rows_ = next != nullptr;
  ++steps_;
  step_time_ = Since(start);
  double sum = 0;
  for (size_t place = 0; place < feeds.size(); ++place) {
    const float mean = std::get<LoDTensor>(fetched[0][place]).span<float>()[0];
    sum += mean * static_cast<double>(feeds[place].samples);
  }
  return sum;
}

absl::Status Learner::BetweenSteps() {
  bool stops = stop_.signal() != 0;
  if (checkpointer_) {
    ASSIGN_OR_RETURN(stops, checkpointer_->AgreeToStop(steps_, stops, step_time_));
    const int64_t every = setup_.checkpoints.every;
    if (!stops && (every == 0 || steps_ % every != 0)) return absl::OkStatus();
    stop_.SetGrace(absl::InfiniteDuration());
    if (!stops) return checkpointer_->SaveInBackground(steps_);
    stop_.AdoptPeerSignal();
    RETURN_IF_ERROR(checkpointer_->Save(steps_));
    // The other ranks wait for rank 0's save, because a supervisor that sees one rank exit may kill
    // the rest.
    group_.Barrier().IgnoreError();
    stop_.SetGrace(kStopGraceBeforeSaving);
  }
  return stops ? Cancelled("stopped after step ", steps_) : absl::OkStatus();
}

absl::StatusOr<std::optional<Model>> Learner::Finish() {
  if (checkpointer_) {
    stop_.SetGrace(absl::InfiniteDuration());
    // A failed save must not lose the trained model too, so its error is kept for Leave to return.
    last_save_ = checkpointer_->Save(steps_);
    if (absl::IsAborted(last_save_)) return last_save_;
  }
  stop_.SetGrace(absl::ZeroDuration());
  const bool first = setup_.job.rank == 0;
  if (servers_) RETURN_IF_ERROR(servers_->client.Finish());
  // Until the last checkpoint is written, the job may need any rank to take its steps again.
  if (servers_ && (first || checkpoints_)) RETURN_IF_ERROR(servers_->client.WaitForTrainers());
  if (!first) return std::nullopt;
  RETURN_IF_ERROR(CollectWeights());
  return model_;
}

absl::Status Learner::Leave() {
  if (checkpointer_) RETURN_IF_ERROR(group_.Barrier());
  return last_save_;
}

absl::Status Learner::Diagnose(const absl::Status& error) const {
  if (error.ok() || stop_.signal() != 0 || dense_on_servers()) return error;
  const absl::Status ring = group_.status();
  const bool lost_a_rank = absl::IsAborted(ring) || absl::IsUnavailable(ring);
  const bool follows = absl::IsCancelled(error) || absl::IsUnavailable(error);
  if (!absl::IsAborted(error) && !(lost_a_rank && follows)) return error;
  const absl::Status& cause = lost_a_rank ? ring : error;
  return checkpoints_ ? Aborted(cause.message()) : DataLoss(cause.message());
}

absl::Status Learner::CollectWeights() {
  const Scope weights = dense_on_servers() ? Scope() : executor_->scope(0);
  if (table_) {
    ASSIGN_OR_RETURN(model_.table, table_->Export(false));
  } else {
    std::vector<std::string> names;
    if (dense_on_servers()) names = DenseNames(model_);
    names.emplace_back(kTable);
    RETURN_IF_ERROR(servers_->client.Get(std::move(names), weights).Wait());
    ASSIGN_OR_RETURN(model_.table, weights.Get<SelectedRows>(kTable));
  }
  for (Parameter& parameter : model_.dense) {
    ASSIGN_OR_RETURN(const LoDTensor value, weights.Get<LoDTensor>(parameter.name));
    ASSIGN_OR_RETURN(parameter.value, value.CopyTo(Place::Host()));
  }
  return absl::OkStatus();
}

}  // namespace sluice::trainer
