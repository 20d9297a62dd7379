// The client's calls that set up a training job, steer it and end it: Declare, DeclareTable,
// SetLearningRate, Finish and WaitForTrainers.

#include "client/status.h"
#include "client/training/geo_worker.h"
#include "client/training/step.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/copy.h"
#include "core/tensor/shape.h"
#include "core/text.h"
#include "params/table.h"
#include "transport/messages/declarations.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using internal::ClientState;

// Each server gets at most `elements` of the parameter, or a share of a table if that is 0.
absl::Status SendDeclaration(ClientState& client, std::vector<Exchange> exchanges,
                             uint64_t elements) {
  RETURN_IF_ERROR(client.EnlistServers(/*wait=*/true));
  // With room from the start, even the first push takes one round trip.
  std::vector<std::pair<int, uint64_t>> marks;
  for (size_t i = 0; i < exchanges.size() && client.options.rank && client.servers() > 1; ++i) {
    const GrantedRoom::Spent expected =
        client.room->Expect(exchanges[i].server, ExpectedPushBytes(elements));
    exchanges[i].request.set_room(expected.wanted);
    marks.emplace_back(exchanges[i].server, expected.mark);
  }
  ASSIGN_OR_RETURN(const std::vector<Answer> answers,
                   RunRound(client, "declare", client.TrainingTimeout(), std::move(exchanges)));
  for (size_t i = 0; i < marks.size(); ++i) {
    client.room->Renew(marks[i].first, marks[i].second, answers[i].response.room());
  }
  for (const v1::Placement& placement : answers[0].response.placements()) {
    client.AddLayout(placement);
  }
  return absl::OkStatus();
}

absl::Status CheckDeclaration(const std::string& name, const LoDTensor& initial,
                              const Optimizer& optimizer) {
  RETURN_IF_ERROR(CheckPath(name));
  RETURN_IF_ERROR(CheckOptimizer(optimizer));
  if (initial.dtype() != DType::kFloat32) {
    return InvalidArgument("parameters are float32, not ", NameOf(initial.dtype()));
  }
  if (!AllFinite(initial)) return InvalidArgument("its first values hold NaN or infinity");
  return absl::OkStatus();
}

// Sends what `plan` gives after this client's earlier training calls, and waits.
absl::Status RunInOrder(
    ClientState& client, const char* verb,
    const std::function<absl::StatusOr<std::vector<Exchange>>(Operation&)>& plan) {
  const OperationPtr operation = Operation::Start(client, verb, client.TrainingTimeout());
  client.training_order.Run(operation, Fence(nullptr), false, [operation, plan] {
    ASSIGN_OR_RETURN(std::vector<Exchange> exchanges, plan(*operation));
    for (Exchange& exchange : exchanges) exchange.request.set_ordered(true);
    operation->Round(std::move(exchanges),
                     [operation](std::vector<Answer>&) { operation->Succeed(); });
    return absl::OkStatus();
  });
  return Pending(operation).Wait();
}

absl::Status IfGeo(ClientState& client, const char* verb,
                   std::function<absl::Status(GeoTrainer&)> action) {
  return client.geo != nullptr ? client.geo->Run(verb, std::move(action)) : absl::OkStatus();
}

}  // namespace

absl::Status Client::Declare(const std::string& name, const LoDTensor& initial,
                             const Optimizer& optimizer) {
  ASSIGN_OR_RETURN(const LoDTensor values, ToHost(initial));
  if (absl::Status status = CheckDeclaration(name, values, optimizer); !status.ok()) {
    return Annotate(status, "declare ", Quote(name));
  }
  v1::Request request;
  v1::Declare& declare = *request.mutable_declare();
  declare.set_name(name);
  *declare.mutable_optimizer() = EncodeOptimizer(optimizer);
  declare.mutable_dims()->Add(values.dims().begin(), values.dims().end());
  declare.set_parts(state_->PartsFor(values));
  declare.set_splits(values.buffer().size() >= state_->options.split_bytes);
  const bool gives_values = mode() != Mode::kSync || state_->options.rank.value_or(0) == 0;
  std::vector<Exchange> exchanges;
  for (uint32_t part = 0; part < declare.parts(); ++part) {
    declare.set_part(part);
    Exchange& exchange =
        exchanges.emplace_back(Exchange{state_->map.ServerOfPart(name, part), request});
    if (!gives_values) continue;
    exchange.values.push_back({name, PartOfTensor(values, declare.parts(), part)});
  }
  RETURN_IF_ERROR(SendDeclaration(*state_, std::move(exchanges),
                                  PartOfTensor(values, declare.parts(), 0).numel()));
  return IfGeo(*state_, "declare", [name, dims = values.dims(), optimizer](GeoTrainer& geo) {
    geo.Declare(name, dims, optimizer);
    return absl::OkStatus();
  });
}

absl::Status Client::DeclareTable(const std::string& name, const TableOptions& options) {
  RETURN_IF_ERROR(CheckPath(name));
  RETURN_IF_ERROR(Annotate(CheckTableOptions(options), "declare ", Quote(name)));
  v1::Request request;
  *request.mutable_declare() = EncodeTable(name, options);
  RETURN_IF_ERROR(SendDeclaration(*state_, ToAll(*state_, request), 0));
  return IfGeo(*state_, "declare",
               [name, options](GeoTrainer& geo) { return geo.DeclareTable(name, options); });
}

absl::Status Client::SetLearningRate(double lr, const std::vector<std::string>& names) {
  auto plan = [lr, names](Operation& operation) -> absl::StatusOr<std::vector<Exchange>> {
    ClientState& client = operation.client();
    RETURN_IF_ERROR(FetchLayouts(operation, names, false));
    internal::ByServer holders(client);
    for (int server = 0; server < client.servers() && names.empty(); ++server) {
      holders.IndexOf(server);
    }
    for (const std::string& name : names) {
      const ClientState::Layout layout = client.FindLayout(name);
      for (uint32_t i = 0; i < (layout->table() ? client.servers() : layout->parts()); ++i) {
        holders[client.map.ServerOfPart(name, i)].request.mutable_set_learning_rate()->add_names(
            name);
      }
    }
    for (Exchange& exchange : holders.exchanges()) {
      exchange.request.mutable_set_learning_rate()->set_lr(lr);
    }
    return std::move(holders.exchanges());
  };
  RETURN_IF_ERROR(RunInOrder(*state_, "setting the learning rate", plan));
  return IfGeo(*state_, "setting the learning rate", [lr, names](GeoTrainer& geo) {
    geo.SetLearningRate(lr, names);
    return absl::OkStatus();
  });
}

absl::Status Client::Finish() {
  RETURN_IF_ERROR(IfGeo(*state_, "finish", &GeoTrainer::Finish));
  return RunInOrder(*state_, "finish",
                    [](Operation& operation) -> absl::StatusOr<std::vector<Exchange>> {
                      RETURN_IF_ERROR(operation.client().lost_step());
                      v1::Request request;
                      request.mutable_finish();
                      return ToAll(operation.client(), request);
                    });
}

absl::Status Client::WaitForTrainers(std::optional<absl::Duration> timeout) {
  v1::Request request;
  request.mutable_await_trainers();
  uint64_t step = 0;
  while (true) {
    absl::Status status = RunRound(*state_, "waiting for the trainers",
                                   timeout.value_or(state_->StepTimeout()), ToAll(*state_, request))
                              .status();
    if (timeout || !absl::IsDeadlineExceeded(status)) return status;
    ASSIGN_OR_RETURN(const std::vector<v1::ServerStatus> servers, FetchStatus(*this));
    if (std::exchange(step, servers[0].step()) == servers[0].step()) return status;
  }
}

}  // namespace sluice
