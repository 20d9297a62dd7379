#include "client/store/staging.h"

#include "core/hash.h"
#include "core/path.h"
#include "core/status.h"
#include "core/tensor/shape.h"
#include "core/text.h"

namespace sluice {
namespace {

using internal::ByServer;
using internal::ClientState;
using Versions = internal::Completion::Versions;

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

}  // namespace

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

uint32_t PartsOfVariable(const ClientState& client, const Variable& variable) {
  const LoDTensor* elements = ElementsOf(variable);
  return elements != nullptr ? client.PartsFor(*elements) : 1;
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

v1::Stage NewStage(const ClientState& client, const std::string& subject) {
  v1::Stage stage;
  stage.set_upload(RandomId());
  stage.set_subject(subject);
  stage.set_home(client.sessions[client.map.HomeOfSubject(subject)]->instance());
  return stage;
}

std::vector<Exchange> StageRequests(const ClientState& client, const v1::Stage& stage,
                                    ByServer staging) {
  const bool to_all = client.has_checkpoints() || stage.has_writer();
  for (int server = 0; server < client.servers() && to_all; ++server) staging.IndexOf(server);
  for (Exchange& exchange : staging.exchanges()) exchange.request.mutable_stage()->MergeFrom(stage);
  return std::move(staging.exchanges());
}

void UploadOutcomes::Replaced(const v1::Response& response) {
  for (const std::string& subject : response.superseded()) Committed(subject, response.commit());
  for (const v1::Settle::Outcome& kept : response.outcomes())
    by_subject_[kept.subject()].MergeFrom(kept);
}

void UploadOutcomes::Finish(const OperationPtr& operation, const Versions& versions) const {
  auto succeed = [operation, versions](const auto&...) {
    operation->Succeed([&](Versions& result) {
      result = versions;
      return absl::OkStatus();
    });
  };
  operation->Round(Requests(*operation), succeed, succeed);
}

void UploadOutcomes::Discard(const Operation& operation) const {
  const OperationPtr cleanup =
      Operation::Start(operation.client(), "discard", operation.client().options.timeout);
  cleanup->Round(Requests(operation), [cleanup](std::vector<Answer>&) { cleanup->Succeed(); });
}

std::vector<Exchange> UploadOutcomes::Requests(const Operation& operation) const {
  v1::Request request;
  request.mutable_settle()->set_elapsed_ms(absl::ToInt64Milliseconds(operation.elapsed()) + 1);
  for (const auto& [subject, outcome] : by_subject_) {
    (*request.mutable_settle()->add_outcomes() = outcome).set_subject(subject);
  }
  return by_subject_.empty() ? std::vector<Exchange>() : ToAll(operation.client(), request);
}

void StageAndCommit(const OperationPtr& operation, std::vector<Exchange> stages,
                    std::vector<Exchange> commits, UploadOutcomes planned,
                    const RecordCommits& record, const std::function<void()>& on_staged) {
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
  operation->Round(std::move(stages), [operation, change, record, on_staged,
                                       map = operation->client().map](std::vector<Answer>& staged) {
    if (on_staged) on_staged();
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

}  // namespace sluice
