// The client's calls that steer a training job and end it: SetLearningRate, Finish and
// WaitForTrainers.

#include "client/status.h"
#include "client/training/geo_worker.h"
#include "client/training/step.h"
#include "core/status.h"

namespace sluice {
namespace {

using internal::ClientState;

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

}  // namespace

absl::Status Withdraw(ClientState& client, v1::Train::Withdrawal what) {
  return RunInOrder(client, "taking gradients back",
                    [what](Operation& operation) -> absl::StatusOr<std::vector<Exchange>> {
                      RETURN_IF_ERROR(operation.client().lost_step());
                      v1::Request request;
                      request.mutable_train()->set_withdraws(what);
                      return ToAll(operation.client(), request);
                    });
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
