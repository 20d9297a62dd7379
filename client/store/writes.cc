// The client's calls that change the store: Put, Publish, Delete and DropScope.
//
// A variable that spans servers changes in three rounds, so that a reader sees the old value or the
// new one. Stage puts its parts on their servers under a fresh upload id. The variable's home
// server then commits that id. Settle tells every server the outcome, so that they free older
// parts.

#include <map>

#include "client/call/client_state.h"
#include "core/hash.h"
#include "core/path.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/messages/values.h"

namespace sluice {
namespace {

using internal::ByServer;
using internal::ClientState;
using Versions = internal::Completion::Versions;

uint32_t PartsOfVariable(const ClientState& client, const Variable& variable) {
  if (const auto* tensor = std::get_if<LoDTensor>(&variable)) return client.PartsFor(*tensor);
  const auto* sparse = std::get_if<SelectedRows>(&variable);
  return sparse != nullptr ? client.PartsFor(sparse->value()) : 1;
}

Variable PartOfVariable(const Variable& variable, uint32_t parts, uint32_t part) {
  if (const auto* tensor = std::get_if<LoDTensor>(&variable))
    return PartOfTensor(*tensor, parts, part);
  const auto* sparse = std::get_if<SelectedRows>(&variable);
  if (sparse == nullptr) return variable;
  const LoDTensor ids =
      *LoDTensor::Wrap(DType::kInt64, {std::ssize(sparse->rows())}, sparse->rows_buffer());
  return *SelectedRows::Wrap(PartOfTensor(ids, parts, part).buffer(), sparse->height(),
                             PartOfTensor(sparse->value(), parts, part));
}

// Adds the variable's parts to the exchanges that stage them, and returns what to commit.
v1::Placement StageParts(const ClientState& client, const NamedVariable& variable,
                         const v1::Stage& stage, ByServer& staging) {
  v1::Placement placement;
  DescribeValue(variable.name, variable.value, *placement.mutable_shape());
  placement.set_parts(PartsOfVariable(client, variable.value));
  placement.set_upload(stage.upload());
  for (uint32_t part = 0; part < placement.parts(); ++part) {
    Exchange& exchange = staging[client.map.ServerOfPart(variable.name, part)];
    *exchange.request.mutable_stage() = stage;
    exchange.values.push_back(
        {variable.name, PartOfVariable(variable.value, placement.parts(), part)});
  }
  return placement;
}

// Where servers take checkpoints, each must say what it has saved of the subject, even if it gets
// no part.
std::vector<Exchange> StageRequests(const ClientState& client, const v1::Stage& stage,
                                    ByServer staging) {
  for (int server = 0; server < client.servers() && client.has_checkpoints(); ++server) {
    *staging[server].request.mutable_stage() = stage;
  }
  return std::move(staging.exchanges());
}

v1::Stage NewStage(const ClientState& client, const std::string& subject) {
  v1::Stage stage;
  stage.set_upload(RandomId());
  stage.set_subject(subject);
  stage.set_home(client.sessions[client.map.HomeOfSubject(subject)]->instance());
  return stage;
}

// Passes on to each home what the servers have answered to Stage.
void AddSaveReports(const ShardMap& map, const std::vector<Answer>& staged,
                    std::vector<Exchange>& commits) {
  for (const Answer& answer : staged) {
    for (const v1::SavedUploads& report : answer.response.saved()) {
      for (Exchange& commit : commits) {
        if (commit.server != map.HomeOfSubject(report.subject())) continue;
        v1::Request& request = commit.request;
        *(request.has_put() ? request.mutable_put()->add_saved()
                            : request.mutable_publish()->add_saved()) = report;
      }
    }
  }
}

// Collects what one call staged, committed and replaced, and tells every server in a Settle round.
class UploadOutcomes {
 public:
  void Staged(const v1::Stage& stage) { by_subject_[stage.subject()].set_upload(stage.upload()); }
  void Committed(const std::string& subject, uint64_t commit) {
    by_subject_[subject].set_commit(commit);
  }
  void Replaced(const v1::Response& response) {
    for (const std::string& subject : response.superseded()) Committed(subject, response.commit());
    for (const v1::Settle::Outcome& kept : response.outcomes()) {
      *by_subject_[kept.subject()].mutable_keep() = kept.keep();
    }
  }

  // Settles, then ends `operation`. The change is committed whether or not the servers hear of
  // this, so the operation succeeds either way.
  void Finish(const OperationPtr& operation, const Versions& versions) const {
    auto succeed = [operation, versions](const auto&...) {
      operation->Succeed([&](Versions& result) {
        result = versions;
        return absl::OkStatus();
      });
    };
    operation->Round(Requests(*operation), succeed, succeed);
  }

  // Has the servers free the staged parts of a change that is known not to have been committed.
  void Discard(const Operation& operation) const {
    const OperationPtr cleanup =
        Operation::Start(operation.client(), "discard", operation.client().options.timeout);
    cleanup->Round(Requests(operation), [cleanup](std::vector<Answer>&) { cleanup->Succeed(); });
  }

  bool empty() const { return by_subject_.empty(); }

 private:
  std::vector<Exchange> Requests(const Operation& operation) const {
    v1::Request request;
    request.mutable_settle()->set_elapsed_ms(absl::ToInt64Milliseconds(operation.elapsed()) + 1);
    for (const auto& [subject, outcome] : by_subject_) {
      (*request.mutable_settle()->add_outcomes() = outcome).set_subject(subject);
    }
    return by_subject_.empty() ? std::vector<Exchange>() : ToAll(operation.client(), request);
  }

  std::map<std::string, v1::Settle::Outcome> by_subject_;
};

// Sends `stages`, then `commits`, and then settles. `record` notes the commits' answers in the
// outcomes, and returns the versions that the call reports.
void StageAndCommit(const OperationPtr& operation, std::vector<Exchange> stages,
                    std::vector<Exchange> commits, UploadOutcomes planned,
                    const std::function<Versions(std::vector<Answer>&, UploadOutcomes&)>& record) {
  struct Change {
    UploadOutcomes outcomes;
    std::vector<Exchange> commits;
    std::atomic<bool> maybe_committed = false;
  };
  absl::Status refusal = operation->CheckCapabilities(commits);
  if (refusal.ok() && !operation->ended())
    refusal = operation->client().EnlistServers(/*wait=*/false);
  if (!refusal.ok()) return operation->Fail(refusal);
  auto change = std::make_shared<Change>();
  change->outcomes = std::move(planned);
  change->commits = std::move(commits);
  if (!stages.empty()) {
    operation->AtEnd([change, raw = operation.get()](const absl::Status&) {
      if (!change->maybe_committed) change->outcomes.Discard(*raw);
    });
  }
  operation->Round(std::move(stages), [operation, change, record,
                                       map = operation->client().map](std::vector<Answer>& staged) {
    AddSaveReports(map, staged, change->commits);
    change->maybe_committed = true;
    const bool one_server = change->commits.size() == 1;
    operation->Round(
        std::move(change->commits),
        [operation, change, record](std::vector<Answer>& answers) {
          Versions versions = record(answers, change->outcomes);
          if (!change->outcomes.empty()) return change->outcomes.Finish(operation, versions);
          operation->Succeed([&](Versions& result) {
            result = std::move(versions);
            return absl::OkStatus();
          });
        },
        [operation, change, one_server](const Answer& failed, const std::vector<Answer>&) {
          change->maybe_committed = !failed.never_sent && !(one_server && failed.from_server);
          operation->Fail(failed.status);
        });
  });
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

void StartPublish(const OperationPtr& operation, const std::string& scope,
                  const std::vector<NamedVariable>& variables, const v1::Response& current) {
  const ClientState& client = operation->client();
  v1::Stage stage = NewStage(client, scope + '/');
  stage.set_version(current.step() + 1);
  if (current.placements_size() > 0) stage.set_base(current.placements(0).upload());
  std::vector<Exchange> commit = {{client.map.HomeOf(scope)}};
  v1::Publish& publish = *commit[0].request.mutable_publish();
  publish.set_scope(scope);
  publish.set_version(stage.version());
  ByServer staging(client);
  for (const NamedVariable& variable : variables) {
    *publish.add_staged() = StageParts(client, variable, stage, staging);
  }
  UploadOutcomes outcomes;
  outcomes.Staged(stage);
  StageAndCommit(operation, StageRequests(client, stage, std::move(staging)), std::move(commit),
                 std::move(outcomes),
                 [scope, stage](std::vector<Answer>& answers, UploadOutcomes& known) {
                   known.Replaced(answers[0].response);
                   known.Committed(stage.subject(), answers[0].response.commit());
                   return Versions{{scope, stage.version()}};
                 });
}

// Checks the names, and returns each one's key in the write order.
absl::StatusOr<std::vector<uint64_t>> CheckNames(const std::vector<NamedVariable>& variables) {
  std::vector<uint64_t> keys;
  absl::flat_hash_set<std::string_view, std::hash<std::string_view>> seen(variables.size());
  for (const NamedVariable& variable : variables) {
    RETURN_IF_ERROR(CheckPath(variable.name));
    if (variables.size() > 1 && !seen.insert(variable.name).second) {
      return InvalidArgument(Quote(variable.name), " is given twice");
    }
    keys.push_back(WriteOrder::KeyOf(variable.name));
  }
  return keys;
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

Pending Client::Publish(const std::string& scope, std::vector<NamedVariable> variables,
                        const PutOptions& options) {
  absl::Status status = CheckPath(scope);
  status.Update(CheckNames(variables).status());
  if (!status.ok()) return internal::Finished(status);
  const OperationPtr operation =
      Operation::Start(*state_, "publish", options.timeout.value_or(state_->options.timeout));
  Fence fence(options.stream);
  fence.Cover(variables);
  auto start = [operation, scope, variables = std::move(variables)] {
    std::vector<Exchange> ask = {{operation->client().map.HomeOf(scope)}};
    ask[0].request.mutable_follow()->set_scope(scope);
    operation->Round(std::move(ask), [operation, scope, variables](std::vector<Answer>& answers) {
      StartPublish(operation, scope, variables, answers[0].response);
    });
    return absl::OkStatus();
  };
  state_->store_order.Run(operation, {WriteOrder::KeyOf(scope)}, true, std::move(fence),
                          std::move(start));
  return Pending(operation);
}

absl::Status Client::Delete(const std::string& name) { return RunDelete(*state_, name, false); }

absl::Status Client::DropScope(const std::string& scope) { return RunDelete(*state_, scope, true); }

}  // namespace sluice
