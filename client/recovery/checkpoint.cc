// Client::Checkpoint takes three rounds, so that every server saves the same step. HOLD stops the
// steps and reports each server's newest. SAVE names the highest of those, and each server starts
// to save once it has applied that step. AWAIT waits until the files are on disk.

#include <algorithm>
#include <vector>

#include "client/call/client_state.h"

namespace sluice {
namespace {

void HoldSteps(const OperationPtr& operation, bool full, bool ordered);

// A new primary knows nothing of the rounds before.
Operation::OnError BeginAgainIfMoved(const OperationPtr& operation, bool full) {
  return [operation, full](const Answer& failed, const std::vector<Answer>&) {
    failed.response.busy() ? HoldSteps(operation, full, false) : operation->Fail(failed.status);
  };
}

void AwaitSaves(const OperationPtr& operation, const std::vector<Answer>& begun, bool full) {
  std::vector<Exchange> exchanges = ToAll(operation->client(), {});
  for (size_t i = 0; i < exchanges.size(); ++i) {
    v1::Checkpoint& await = *exchanges[i].request.mutable_checkpoint();
    await.set_phase(v1::Checkpoint::AWAIT);
    await.set_save(begun[i].response.save());
  }
  operation->Round(
      std::move(exchanges), [operation](std::vector<Answer>&) { operation->Succeed(); },
      BeginAgainIfMoved(operation, full));
}

// The servers that are behind apply one more step, which they have been sent or soon will be.
void SaveHeldStep(const OperationPtr& operation, const std::vector<Answer>& held, bool full) {
  v1::Request request;
  v1::Checkpoint& save = *request.mutable_checkpoint();
  save.set_full(full);
  for (const Answer& answer : held) save.set_step(std::max(save.step(), answer.response.step()));
  for (const Answer& answer : held) {
    if (answer.response.step() != save.step()) continue;
    save.set_save(std::max(save.save(), answer.response.save()));
  }
  operation->Round(
      ToAll(operation->client(), request),
      [operation, full](std::vector<Answer>& begun) { AwaitSaves(operation, begun, full); },
      BeginAgainIfMoved(operation, full));
}

void HoldSteps(const OperationPtr& operation, bool full, bool ordered) {
  v1::Request request;
  request.set_ordered(ordered);
  request.mutable_checkpoint()->set_phase(v1::Checkpoint::HOLD);
  operation->Round(
      ToAll(operation->client(), request),
      [operation, full](std::vector<Answer>& held) { SaveHeldStep(operation, held, full); });
}

Pending StartCheckpoint(internal::ClientState& client, std::optional<absl::Duration> timeout,
                        bool full) {
  const OperationPtr operation =
      Operation::Start(client, "the checkpoint", timeout.value_or(client.StepTimeout()));
  client.training_order.Run(operation, Fence(nullptr), false, [operation, full] {
    HoldSteps(operation, full, /*ordered=*/true);
    return absl::OkStatus();
  });
  return Pending(operation);
}

}  // namespace

Pending Client::Checkpoint(std::optional<absl::Duration> timeout) {
  return StartCheckpoint(*state_, timeout, /*full=*/false);
}

Pending Client::FullCheckpoint(std::optional<absl::Duration> timeout) {
  return StartCheckpoint(*state_, timeout, /*full=*/true);
}

}  // namespace sluice
