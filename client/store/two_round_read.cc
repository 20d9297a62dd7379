#include "client/store/two_round_read.h"

#include <utility>

#include "core/status.h"

namespace sluice {

void TwoRoundRead::Locate() {
  std::vector<Exchange> questions = questions_;
  for (Exchange& exchange : questions) {
    v1::Request& request = exchange.request;
    (request.has_get() ? request.mutable_get()->mutable_lost()
                       : request.mutable_follow()->mutable_lost())
        ->Assign(lost_.begin(), lost_.end());
  }
  operation_->Round(std::move(questions), [self = shared_from_this()](auto& answers) {
    const absl::Status status = self->Fetch(std::move(answers));
    if (!status.ok()) self->operation_->Fail(status);
  });
}

absl::Status TwoRoundRead::Fetch(std::vector<Answer> located) {
  uint64_t uploads = 1;
  for (const Answer& answer : located) {
    for (const v1::Placement& placement : answer.response.placements())
      uploads += placement.upload();
  }
  const bool same_as_before = std::exchange(last_uploads_, uploads) == uploads;
  ASSIGN_OR_RETURN(std::vector<Exchange> fetches, Plan(std::move(located)));
  const auto self = shared_from_this();
  operation_->Round(
      std::move(fetches),
      [self](std::vector<Answer>& parts) {
        if (const absl::Status status = self->Take(parts); !status.ok())
          self->operation_->Fail(status);
      },
      [self, same_as_before](const Answer& failed, const std::vector<Answer>&) {
        self->OnFetchFailed(failed, same_as_before);
      });
  return absl::OkStatus();
}

void TwoRoundRead::OnFetchFailed(const Answer& failed, bool same_as_before) {
  constexpr absl::Duration kPauseForFollowers = absl::Milliseconds(20);
  const bool missing = absl::IsNotFound(failed.status);
  if (!same_as_before && (missing || absl::IsAborted(failed.status))) return Locate();
  if (!missing) return operation_->Fail(failed.status);
  // Servers that follow checkpoints reach the next one at slightly different times.
  if (operation_->client().job.follows_checkpoints() &&
      operation_->remaining() > 2 * kPauseForFollowers) {
    return operation_->Later(kPauseForFollowers, [self = shared_from_this()] { self->Locate(); });
  }
  const uint64_t lost = failed.response.lost();
  if (lost != 0 && lost_.insert(lost).second) return Locate();
  operation_->Fail(
      DataLoss(failed.status.message(),
               "; it restarted empty, or this client lists other servers than the writer did"));
}

}  // namespace sluice
