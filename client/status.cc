#include "client/status.h"

#include "client/client_state.h"
#include "core/status.h"

namespace sluice {

absl::StatusOr<std::vector<v1::ServerStatus>> FetchStatus(Client& client) {
  internal::ClientState& state = internal::ClientState::Of(client);
  v1::Request request;
  request.mutable_get_status();
  ASSIGN_OR_RETURN(std::vector<Answer> answers,
                   RunRound(state, "status", state.options.timeout, ToAll(state, request)));
  std::vector<v1::ServerStatus> statuses;
  statuses.reserve(answers.size());
  for (Answer& answer : answers) statuses.push_back(std::move(*answer.response.mutable_status()));
  return statuses;
}

}  // namespace sluice
