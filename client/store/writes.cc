// The client's calls that change stored variables: Put, Delete and DropScope.

#include "client/store/staging.h"
#include "core/path.h"
#include "core/status.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using internal::ByServer;
using internal::ClientState;
using Versions = internal::Completion::Versions;

// Adds the variable's parts to the exchanges that stage them, and returns what to commit.
v1::Placement StageParts(const ClientState& client, const NamedVariable& variable,
                         const v1::Stage& stage, ByServer& staging) {
  v1::Placement placement;
  DescribeValue(variable.name, variable.value, *placement.mutable_shape());
  placement.set_parts(PartsOfVariable(client, variable.value));
  placement.set_upload(stage.upload());
  for (uint32_t part = 0; part < placement.parts(); ++part) {
    Exchange& exchange = staging[client.map.ServerOfPart(variable.name, part)];
    exchange.values.push_back(
        {variable.name, PartOfVariable(variable.value, placement.parts(), part)});
  }
  return placement;
}

void StartPut(const OperationPtr& operation, std::vector<NamedVariable> variables) {
  const ClientState& client = operation->client();
  std::vector<Exchange> stages;
  ByServer commits(client);
  UploadOutcomes outcomes;
  for (NamedVariable& variable : variables) {
    Exchange& home = commits[client.map.HomeOf(variable.name)];
    v1::Put& put = *home.request.mutable_put();
    if (PartsOfVariable(client, variable.value) == 1) {
      home.values.push_back(std::move(variable));
      continue;
    }
    const v1::Stage stage = NewStage(client, variable.name);
    ByServer staging(client);
    *put.add_staged() = StageParts(client, variable, stage, staging);
    for (Exchange& exchange : StageRequests(client, stage, std::move(staging)))
      stages.push_back(std::move(exchange));
    outcomes.Staged(stage);
  }
  // Each commit's names, in the order of its answer's versions.
  struct Names {
    std::vector<std::string> all;
    size_t whole = 0;
  };
  auto names = std::make_shared<std::vector<Names>>();
  for (const Exchange& commit : commits.exchanges()) {
    Names& listed = names->emplace_back(Names{.whole = commit.values.size()});
    for (const NamedVariable& value : commit.values) listed.all.push_back(value.name);
    for (const auto& staged : commit.request.put().staged()) {
      listed.all.push_back(staged.shape().name());
    }
  }
  auto record = [names](std::vector<Answer>& answers, UploadOutcomes& known) {
    Versions versions;
    for (size_t i = 0; i < answers.size(); ++i) {
      const v1::Response& response = answers[i].response;
      Names& listed = (*names)[i];
      known.Replaced(response);
      for (int k = 0; k < listed.all.size() && k < response.versions_size(); ++k) {
        if (k >= listed.whole) known.Committed(listed.all[k], response.commit());
        versions.emplace_back(std::move(listed.all[k]), response.versions(k));
      }
    }
    return versions;
  };
  StageAndCommit(operation, std::move(stages), std::move(commits.exchanges()), std::move(outcomes),
                 record);
}

absl::Status RunDelete(ClientState& client, const std::string& name, bool scope) {
  RETURN_IF_ERROR(CheckPath(name));
  client.store_order.AwaitWrites();
  v1::Request request;
  request.mutable_delete_()->set_name(name);
  request.mutable_delete_()->set_scope(scope);
  const OperationPtr operation = Operation::Start(client, "delete", client.options.timeout);
  std::vector<Exchange> exchanges = scope ? ToAll(client, request) : std::vector<Exchange>();
  if (!scope) exchanges.push_back({client.map.HomeOf(name), request});
  StageAndCommit(operation, {}, std::move(exchanges), {},
                 [](std::vector<Answer>& answers, UploadOutcomes& known) {
                   for (const Answer& answer : answers) known.Replaced(answer.response);
                   return Versions();
                 });
  return Pending(operation).Wait();
}

}  // namespace

Pending Client::Put(std::vector<NamedVariable> variables, const PutOptions& options) {
  if (options.keep != 0)
    return internal::Finished(InvalidArgument("only a published scope keeps earlier versions"));
  absl::StatusOr<std::vector<uint64_t>> keys = CheckNames(variables);
  if (!keys.ok()) return internal::Finished(keys.status());
  const OperationPtr operation =
      Operation::Start(*state_, "put", options.timeout.value_or(state_->options.timeout));
  Fence fence(options.stream);
  fence.Cover(variables);
  state_->store_order.Run(operation, *std::move(keys), true, std::move(fence),
                          [operation, variables = std::move(variables)]() mutable {
                            StartPut(operation, std::move(variables));
                            return absl::OkStatus();
                          });
  return Pending(operation);
}

absl::Status Client::Delete(const std::string& name) { return RunDelete(*state_, name, false); }

absl::Status Client::DropScope(const std::string& scope) { return RunDelete(*state_, scope, true); }

}  // namespace sluice
