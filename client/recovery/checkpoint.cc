// Client::Checkpoint takes three rounds, so that every server saves the same step. HOLD stops the
// steps and reports each server's newest. SAVE names the highest of those, and each server starts
// to save once it has applied that step. AWAIT waits until the files are on disk.

#include <algorithm>
#include <vector>

#include "client/call/client_state.h"

namespace sluice {
namespace {

void AwaitSaves(const OperationPtr& operation, const std::vector<Answer>& begun) {
  std::vector<Exchange> exchanges = ToAll(operation->client(), {});
  for (size_t i = 0; i < exchanges.size(); ++i) {
    v1::Checkpoint& await = *exchanges[i].request.mutable_checkpoint();
    await.set_phase(v1::Checkpoint::AWAIT);
    await.set_save(begun[i].response.save());
  }
  operation->Round(std::move(exchanges),
                   [operation](std::vector<Answer>&) { operation->Succeed(); });
}

// The servers that are behind apply one more step, which they have been sent or soon will be.
void SaveHeldStep(const OperationPtr& operation, const std::vector<Answer>& held) {
  v1::Request request;
  v1::Checkpoint& save = *request.mutable_checkpoint();
  for (const Answer& answer : held) save.set_step(std::max(save.step(), answer.response.step()));
  for (const Answer& answer : held) {
    if (answer.response.step() != save.step()) continue;
    save.set_save(std::max(save.save(), answer.response.save()));
  }
  operation->Round(ToAll(operation->client(), request),
                   [operation](std::vector<Answer>& begun) { AwaitSaves(operation, begun); });
}

}  // namespace

Pending Client::Checkpoint(std::optional<absl::Duration> timeout) {
  const OperationPtr operation =
      Operation::Start(*state_, "the checkpoint", timeout.value_or(state_->StepTimeout()));
  state_->training_order.Run(operation, Fence(nullptr), false, [operation] {
    v1::Request request;
    request.set_ordered(true);
    request.mutable_checkpoint()->set_phase(v1::Checkpoint::HOLD);
    operation->Round(ToAll(operation->client(), request),
                     [operation](std::vector<Answer>& held) { SaveHeldStep(operation, held); });
    return absl::OkStatus();
  });
  return Pending(operation);
}

}  // namespace sluice
