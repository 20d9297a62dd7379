#include "cmd/trainer/learn/learner.h"

#include <utility>

#include "core/status.h"
#include "executor/ops/update.h"

namespace sluice::trainer {
namespace {

constexpr const char* kNextIds = "next_ids";
constexpr const char* kFingerprint = "trainer/fingerprint";
constexpr const char* kStepNumber = "step";

const LoDTensor& IdsOf(const Feed& feed) {
  return std::get<LoDTensor>(feed.variables.front().value);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Learner>> Learner::Create(Setup setup, Model initial) {
  auto learner = std::make_unique<Learner>(std::move(setup), std::move(initial));
  const Setup& chosen = learner->setup_;
  if (chosen.strategy == Strategy::kAllReduce) {
    ASSIGN_OR_RETURN(
        learner->table_,
        ops::LocalTable::Create(LocalTableOptions(learner->model_.architecture, chosen.optimizer),
                                chosen.places));
  } else {
    RETURN_IF_ERROR(learner->JoinServers());
  }
  const bool several_gpus = chosen.places.size() > 1 && chosen.places.front().is_cuda();
  if (!learner->dense_on_servers() && (chosen.job.world > 1 || several_gpus)) {
    RETURN_IF_ERROR(learner->JoinRing());
  }
  RETURN_IF_ERROR(learner->BuildExecutor());
  return learner;
}

absl::Status Learner::JoinServers() {
  ClientOptions options = setup_.client;
  options.servers = setup_.job.servers;
  options.rank = setup_.job.rank;
  ASSIGN_OR_RETURN(client_, Client::Connect(std::move(options)));
  const bool elastic = client_->mode() != Mode::kSync && client_->trainers() > 0;
  if (client_->trainers() != setup_.job.world && !elastic) {
    return FailedPrecondition("the servers expect ", client_->trainers(),
                              " trainers but --world is ", setup_.job.world,
                              "; start each pserver with --trainers ", setup_.job.world);
  }
  RETURN_IF_ERROR(
      client_->DeclareTable(kTable, ServerTableOptions(model_.architecture, setup_.optimizer)));
  if (client_->mode() == Mode::kSync) RETURN_IF_ERROR(CheckSameJob());
  if (!dense_on_servers()) return absl::OkStatus();
  for (const Parameter& parameter : model_.dense) {
    RETURN_IF_ERROR(client_->Declare(parameter.name, parameter.value, setup_.optimizer));
  }
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> Learner::StepsOnServers() {
  ASSIGN_OR_RETURN(const std::vector<VariableInfo> variables, client_->List());
  for (const VariableInfo& variable : variables) {
    if (variable.name == kTable) return variable.version - 1;
  }
  return 0;
}

absl::Status Learner::CheckSameJob() {
  ASSIGN_OR_RETURN(const uint64_t steps, StepsOnServers());
  if (steps > 0) {
    return FailedPrecondition("the servers hold ", steps, " steps of an earlier run; restart them");
  }
  if (setup_.job.rank == 0) {
    return client_->Put({{kFingerprint, LoDTensor::FromVector<int64_t>({setup_.fingerprint})}})
        .Wait();
  }
  const Scope scope;
  RETURN_IF_ERROR(client_->Get({kFingerprint}, scope, {.min_version = 1}).Wait());
  ASSIGN_OR_RETURN(const LoDTensor first, scope.Get<LoDTensor>(kFingerprint));
  if (first.span<int64_t>().size() == 1 && first.span<int64_t>()[0] == setup_.fingerprint)
    return absl::OkStatus();
  return FailedPrecondition("trainers 0 and ", setup_.job.rank,
                            " differ in their data, --batch or --seed; ",
                            "give each the whole file, and it takes its own share");
}

// Outside synchronous mode, the others may be any distance behind.
absl::Status Learner::AwaitOthers() {
  for (uint64_t seen = 0;;) {
    absl::Status status = client_->WaitForTrainers();
    if (!absl::IsDeadlineExceeded(status)) return status;
    ASSIGN_OR_RETURN(const uint64_t steps, StepsOnServers());
    if (std::exchange(seen, steps) == steps) return status;
  }
}

absl::Status Learner::JoinRing() {
  CommunicatorOptions options = CommunicatorOptions::For(setup_.job, setup_.places);
  options.timeout = setup_.client.timeout;
  options.credentials = setup_.client.credentials;
  options.insecure = setup_.insecure;
  options.share_gpu = setup_.share_gpu;
  ASSIGN_OR_RETURN(communicator_, Communicator::Create(std::move(options)));
  return absl::OkStatus();
}

absl::Status Learner::BuildExecutor() {
  ExecutorOptions options{.places = setup_.places,
                          .loss = kLoss,
                          .host_variables = {kIds, kNextIds, kStepNumber},
                          .communicator = communicator_ ? &*communicator_ : nullptr,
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
    program.push_back(ExchangeOp(*client_, std::move(exchange)));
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

// Reads what the step before would have.
absl::Status Learner::PullFirst(const StepInput& input) {
  for (int place = 0; place < input.feeds.size(); ++place) {
    Reads reads{.rows = {{kTable, IdsOf(input.feeds[place]), kRows}}};
    if (dense_on_servers()) reads.parameters = DenseNames(model_);
    RETURN_IF_ERROR(client_->Pull(std::move(reads), executor_->scope(place)).Wait());
  }
  return absl::OkStatus();
}

absl::StatusOr<double> Learner::Step(int64_t step, const StepInput& input, const StepInput* next) {
  if (client_ && !has_rows_) RETURN_IF_ERROR(PullFirst(input));
  std::vector<Feed> feeds = input.feeds;
  for (size_t place = 0; place < feeds.size(); ++place) {
    std::vector<NamedVariable>& variables = feeds[place].variables;
    if (client_) {
      variables.push_back(
          {kNextIds, next ? IdsOf(next->feeds[place]) : LoDTensor::FromVector<int64_t>({})});
    }
    if (!dense_on_servers()) {
      variables.push_back({kStepNumber, LoDTensor::FromVector<int64_t>({step + 1})});
    }
  }
  has_rows_ = false;
  ASSIGN_OR_RETURN(const auto fetched, executor_->Run(feeds, {kLoss}, {input.global_rows}));
  has_rows_ = next != nullptr;
  double sum = 0;
  for (size_t place = 0; place < feeds.size(); ++place) {
    const float mean = std::get<LoDTensor>(fetched[0][place]).span<float>()[0];
    sum += mean * static_cast<double>(feeds[place].samples);
  }
  return sum;
}

absl::StatusOr<std::optional<Model>> Learner::Finish() {
  if (client_) RETURN_IF_ERROR(client_->Finish());
  if (setup_.job.rank != 0) return std::nullopt;
  if (client_) RETURN_IF_ERROR(AwaitOthers());
  RETURN_IF_ERROR(CollectWeights());
  return model_;
}

absl::Status Learner::CollectWeights() {
  const Scope weights = dense_on_servers() ? Scope() : executor_->scope(0);
  if (table_) {
    ASSIGN_OR_RETURN(model_.table, table_->Export(false));
  } else {
    std::vector<std::string> names;
    if (dense_on_servers()) names = DenseNames(model_);
    names.emplace_back(kTable);
    RETURN_IF_ERROR(client_->Get(std::move(names), weights).Wait());
    ASSIGN_OR_RETURN(model_.table, weights.Get<SelectedRows>(kTable));
  }
  for (Parameter& parameter : model_.dense) {
    ASSIGN_OR_RETURN(const LoDTensor value, weights.Get<LoDTensor>(parameter.name));
    ASSIGN_OR_RETURN(parameter.value, value.CopyTo(Place::Host()));
  }
  return absl::OkStatus();
}

}  // namespace sluice::trainer
