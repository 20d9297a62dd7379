#include "client/status.h"

#include "client/call/client_state.h"
#include "core/endpoint.h"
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

std::string AddressOfServer(Client& client, size_t index) {
  return internal::ClientState::Of(client).sessions.at(index)->address();
}

absl::StatusOr<std::vector<ServerContact>> ServerContact::ForEach(const ClientOptions& options) {
  if (options.timeout <= absl::ZeroDuration()) return InvalidArgument("timeout must be positive");
  std::vector<ServerContact> contacts;
  for (const std::string& server : options.servers) {
    RETURN_IF_ERROR(ParseHostPort(server).status());
    ClientOptions alone = options;
    alone.servers = {server};
    contacts.push_back(ServerContact(std::move(alone)));
  }
  return contacts;
}

absl::StatusOr<v1::Response> ServerContact::Ask(const v1::Request& request) {
  if (!client_) {
    ASSIGN_OR_RETURN(client_, internal::ClientState::ConnectAlone(options_));
  }
  internal::ClientState& state = internal::ClientState::Of(*client_);
  absl::StatusOr<std::vector<Answer>> answers =
      RunRound(state, "the request", options_.timeout, ToAll(state, request));
  if (answers.ok()) return std::move(answers->front().response);
  client_.reset();
  return answers.status();
}

}  // namespace sluice
