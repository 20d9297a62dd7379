#include "client/call/whole_step.h"

#include <algorithm>

#include "client/call/client_state.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

constexpr absl::Duration kFirstLookAtSteps = absl::Milliseconds(5);
constexpr absl::Duration kLongestLookAtSteps = absl::Milliseconds(200);

}  // namespace

void WholeStepReader::Retry(const OperationPtr& operation, uint64_t oldest, uint64_t newest,
                            const Again& again) {
  const bool stands_still = oldest == oldest_ && newest == newest_;
  oldest_ = oldest;
  newest_ = newest;
  if (stands_still) return WatchServers(operation, kFirstLookAtSteps, again);
  if (operation->remaining() <= absl::ZeroDuration()) {
    return operation->Fail(Judge(*operation, {}, absl::ZeroDuration()));
  }
  // The lead grows by the steps that the last attempt came too late.
  if (aimed_at_ != 0) lead_ = newest >= aimed_at_ ? lead_ + newest - aimed_at_ : lead_ / 2;
  aimed_at_ = newest + lead_;
  again(aimed_at_);
}

void WholeStepReader::WatchServers(const OperationPtr& operation, absl::Duration pause,
                                   const Again& again) {
  operation->Later(pause, [self = shared_from_this(), operation, pause, again] {
    const internal::ClientState& client = operation->client();
    const absl::Duration heartbeat_timeout = absl::Milliseconds(client.job.heartbeat_timeout_ms());
    v1::Request request;
    request.mutable_get_status();
    operation->Round(ToAll(client, request), [=](std::vector<Answer>& statuses) {
      const auto [oldest, newest] = std::ranges::minmax_element(
          statuses, {}, [](const Answer& answer) { return answer.response.status().step(); });
      if (oldest->response.status().step() != self->oldest_ ||
          newest->response.status().step() != self->newest_) {
        self->aimed_at_ = 0;
        return again(0);
      }
      const absl::Status verdict = self->Judge(*operation, statuses, heartbeat_timeout);
      if (!verdict.ok()) return operation->Fail(verdict);
      self->WatchServers(operation, std::min(2 * pause, kLongestLookAtSteps), again);
    });
  });
}

absl::Status WholeStepReader::Judge(const Operation& operation, const std::vector<Answer>& statuses,
                                    absl::Duration heartbeat_timeout) const {
  const std::string differ =
      Cat("the servers stand at different steps, ", oldest_, " and ", newest_);
  std::string awaited;
  for (const Answer& answer : statuses) {
    const v1::ServerStatus& status = answer.response.status();
    if (!status.failure().empty())
      return DataLoss(differ, ", and the job has failed: ", status.failure());
    for (const v1::ServerStatus::Trainer& trainer : status.trainers()) {
      if (trainer.steps() >= newest_ || trainer.state() == v1::ServerStatus::Trainer::FINISHED)
        continue;
      if (absl::Milliseconds(trainer.silent_ms()) > heartbeat_timeout) {
        return DataLoss(differ, ", because trainer ", trainer.rank(),
                        " died halfway through a push; `sluice status` shows them");
      }
      awaited = Cat(", and one still waits for trainer ", trainer.rank());
    }
  }
  if (operation.remaining() > absl::ZeroDuration()) return absl::OkStatus();
  return DeadlineExceeded("after ", FormatSeconds(operation.elapsed()), " ", differ, awaited,
                          "; `sluice status` shows them");
}

}  // namespace sluice
