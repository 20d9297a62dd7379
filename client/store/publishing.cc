// The client's calls that change a published scope: Publish, KeepVersions and RollBack.

#include "client/store/publishing.h"

#include "client/store/staging.h"
#include "core/path.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

using internal::ByServer;
using internal::ClientState;
using Versions = internal::Completion::Versions;

// The error of a writer's own call, which names who was missing, gets this long to arrive first.
constexpr absl::Duration kWatchOutlastsBy = absl::Milliseconds(500);

// Asks the home for that version, or with 0 for the current one.
std::vector<Exchange> AskForVersion(const ClientState& client, const std::string& scope,
                                    uint64_t version) {
  std::vector<Exchange> question = {{client.map.HomeOf(scope)}};
  question[0].request.mutable_follow()->set_scope(scope);
  question[0].request.mutable_follow()->set_version(version);
  return question;
}

// For a lone writer, whose next version has these variables. `current` answers AskForVersion.
v1::Stage StageAfter(const ClientState& client, const std::string& scope,
                     const v1::Response& current, const Placements& variables) {
  v1::Stage stage = NewStage(client, scope + '/');
  stage.set_version(current.step() + 1);
  stage.set_base(BaseOfVersion(current.placements(), variables));
  return stage;
}

Versions ResultOfPublish(const v1::Stage& stage, const std::vector<std::string>& tensors) {
  const std::string& subject = stage.subject();
  Versions result = {{subject.substr(0, subject.size() - 1), stage.version()},
                     {subject, stage.upload()}};
  for (const std::string& name : tensors) result.emplace_back(subject + name, stage.version());
  return result;
}

struct VersionCommit {
  std::string scope;
  v1::Stage stage;
  Placements variables;
  int keep = 0;
  Versions result;
};

void StageAndPublish(const OperationPtr& operation, std::vector<Exchange> stages,
                     VersionCommit version, const std::function<void()>& on_staged = nullptr) {
  std::vector<Exchange> commit = {{operation->client().map.HomeOf(version.scope)}};
  v1::Publish& publish = *commit[0].request.mutable_publish();
  publish.set_scope(version.scope);
  publish.set_version(version.stage.version());
  publish.set_keep(version.keep);
  for (v1::Placement& variable : version.variables) variable.set_upload(version.stage.upload());
  publish.mutable_staged()->Swap(&version.variables);
  UploadOutcomes outcomes;
  outcomes.Staged(version.stage);
  auto record = [subject = version.stage.subject(), result = std::move(version.result)](
                    std::vector<Answer>& answers, UploadOutcomes& known) {
    known.Replaced(answers[0].response);
    known.Committed(subject, answers[0].response.commit());
    return result;
  };
  StageAndCommit(operation, std::move(stages), std::move(commit), std::move(outcomes), record,
                 on_staged);
}

// One writer's call, from its first round on.
class VersionWriter : public std::enable_shared_from_this<VersionWriter> {
 public:
  VersionWriter(OperationPtr operation, const VersionToPublish& version, OutgoingVersion outgoing)
      : operation_(std::move(operation)),
        client_(operation_->client()),
        scope_(version.scope),
        writer_(version.writer),
        keep_(version.options.keep),
        outgoing_(std::move(outgoing)) {}

  absl::Status Begin() {
    const auto self = shared_from_this();
    if (!writer_) {
      operation_->Round(AskForVersion(client_, scope_, 0), [self](std::vector<Answer>& answers) {
        self->PublishAlone(answers[0].response);
      });
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(client_.EnlistServers(/*wait=*/false));
    std::vector<Exchange> offer = ToHome(v1::Join::OFFER, 0);
    offer[0].request.mutable_join()->mutable_offers()->Assign(outgoing_.offers().begin(),
                                                              outgoing_.offers().end());
    operation_->Round(std::move(offer), [self](std::vector<Answer>& answers) {
      self->PublishTogether(answers[0].response);
    });
    return absl::OkStatus();
  }

 private:
  void PublishAlone(const v1::Response& current) {
    Placements variables;
    for (const v1::Join::Offer& offer : outgoing_.offers()) *variables.Add() = offer.placement();
    const v1::Stage stage = StageAfter(client_, scope_, current, variables);
    StageAndPublish(operation_, outgoing_.Stage(client_, stage),
                    {scope_, stage, std::move(variables), keep_,
                     ResultOfPublish(stage, outgoing_.NamesOfTensors())});
  }

  // Every writer stages, and watches the home for the end. Writer 0 commits.
  void PublishTogether(v1::Response& plan) {
    v1::Stage stage = plan.stage();
    *stage.mutable_writer() = *writer_;
    for (const uint32_t offer : plan.skipped()) outgoing_.Skip(offer);
    Versions result = ResultOfPublish(stage, outgoing_.NamesOfTensors());
    const OperationPtr watch = Watch(stage.upload(), result);
    std::vector<Exchange> stages = outgoing_.Stage(client_, stage);
    if (writer_->index() != 0) {
      return operation_->Round(
          std::move(stages),
          [operation = operation_, watch](std::vector<Answer>&) { operation->WaitsFor(watch); });
    }
    StageAndPublish(
        operation_, std::move(stages),
        {scope_, stage, std::move(*plan.mutable_placements()), keep_, std::move(result)},
        [watch] { watch->Cancel(); });
  }

  // Ends this writer's call when another's has failed, or when writer 0 has committed. Tells the
  // others if this one's fails.
  OperationPtr Watch(uint64_t upload, const Versions& result) {
    OperationPtr watch =
        Operation::Start(client_, "publish", operation_->remaining() + kWatchOutlastsBy);
    operation_->AtEnd([&client = client_, watch, withdrawal = ToHome(v1::Join::WITHDRAW, upload)](
                          const absl::Status& status) mutable {
      watch->Cancel();
      if (status.ok()) return;
      withdrawal[0].request.mutable_join()->set_code(static_cast<int>(status.code()));
      withdrawal[0].request.mutable_join()->set_error(std::string(status.message()));
      const OperationPtr telling = Operation::Start(client, "withdraw", client.options.timeout);
      telling->Round(std::move(withdrawal),
                     [telling](std::vector<Answer>&) { telling->Succeed(); });
    });
    watch->Round(
        ToHome(v1::Join::WATCH, upload),
        [operation = operation_, result](std::vector<Answer>&) {
          operation->Succeed([&](Versions& versions) {
            versions = result;
            return absl::OkStatus();
          });
        },
        [operation = operation_](const Answer& failed, const std::vector<Answer>&) {
          operation->Fail(failed.status);
        });
    return watch;
  }

  std::vector<Exchange> ToHome(v1::Join::Phase phase, uint64_t upload) const {
    std::vector<Exchange> exchanges = {{client_.map.HomeOf(scope_)}};
    v1::Join& join = *exchanges[0].request.mutable_join();
    join.set_phase(phase);
    join.set_scope(scope_);
    *join.mutable_writer() = *writer_;
    join.set_upload(upload);
    return exchanges;
  }

  const OperationPtr operation_;
  ClientState& client_;
  const std::string scope_;
  const std::optional<v1::Writer> writer_;
  const int keep_;
  OutgoingVersion outgoing_;
};

// `wanted` and `current` answer AskForVersion.
void PublishCopy(const OperationPtr& operation, const std::string& scope, v1::Response& wanted,
                 const v1::Response& current) {
  const ClientState& client = operation->client();
  const v1::Stage stage = StageAfter(client, scope, current, wanted.placements());
  ByServer staging(client);
  for (const v1::Placement& variable : wanted.placements()) {
    for (uint32_t part = 0; part < std::min<uint32_t>(variable.parts(), client.servers()); ++part) {
      Exchange& exchange = staging[client.map.ServerOfPart(variable.shape().name(), part)];
      exchange.request.mutable_stage()->set_copy_of(variable.upload());
    }
  }
  StageAndPublish(
      operation, StageRequests(client, stage, std::move(staging)),
      {scope, stage, std::move(*wanted.mutable_placements()), 0, ResultOfPublish(stage, {})});
}

absl::StatusOr<OutgoingVersion> PrepareVersion(ClientState& client, const VersionToPublish& version,
                                               Fence& fence) {
  RETURN_IF_ERROR(CheckPath(version.scope));
  RETURN_IF_ERROR(CheckKeep(version.options.keep));
  std::vector<NamedVariable> variables;
  variables.reserve(version.values.size());
  uint64_t compared = 0;
  for (const PublishedValue& value : version.values) {
    variables.push_back(value.variable);
    if (value.previous && !value.previous->place().is_cuda())
      compared += value.previous->buffer().size();
  }
  RETURN_IF_ERROR(CheckNames(variables).status());
  ASSIGN_OR_RETURN(OutgoingVersion outgoing,
                   OutgoingVersion::Cut(client, version.values, !version.writer));
  RETURN_IF_ERROR(
      outgoing.FindChanges(version.base, {client.PoolFor(compared), version.options.stream}));
  fence.Cover(variables);
  return outgoing;
}

}  // namespace

Pending StartPublish(ClientState& client, const VersionToPublish& version) {
  Fence fence(version.options.stream);
  absl::StatusOr<OutgoingVersion> outgoing = PrepareVersion(client, version, fence);
  if (!outgoing.ok()) return internal::Finished(outgoing.status());
  const OperationPtr operation =
      Operation::Start(client, "publish", version.options.timeout.value_or(client.options.timeout));
  const auto writer = std::make_shared<VersionWriter>(operation, version, *std::move(outgoing));
  client.store_order.Run(operation, {WriteOrder::KeyOf(version.scope)}, true, std::move(fence),
                         [writer] { return writer->Begin(); });
  return Pending(operation);
}

Pending Client::Publish(const std::string& scope, std::vector<NamedVariable> variables,
                        const PutOptions& options) {
  VersionToPublish version = {.scope = scope, .options = options};
  version.values.reserve(variables.size());
  for (NamedVariable& variable : variables) version.values.push_back({std::move(variable)});
  return StartPublish(*state_, version);
}

absl::Status Client::KeepVersions(const std::string& scope, int keep) {
  RETURN_IF_ERROR(CheckPath(scope));
  RETURN_IF_ERROR(keep == 0 ? InvalidArgument("a scope keeps at least 1 version")
                            : CheckKeep(keep));
  state_->store_order.AwaitWrites();
  std::vector<Exchange> commit = {{state_->map.HomeOf(scope)}};
  commit[0].request.mutable_publish()->set_scope(scope);
  commit[0].request.mutable_publish()->set_keep(keep);
  const OperationPtr operation =
      Operation::Start(*state_, "keeping versions", state_->options.timeout);
  StageAndCommit(operation, {}, std::move(commit), {},
                 [](std::vector<Answer>& answers, UploadOutcomes& known) {
                   known.Replaced(answers[0].response);
                   return Versions();
                 });
  return Pending(operation).Wait();
}

Pending Client::RollBack(const std::string& scope, uint64_t version,
                         std::optional<absl::Duration> timeout) {
  if (absl::Status status = CheckPath(scope); !status.ok()) return internal::Finished(status);
  const OperationPtr operation =
      Operation::Start(*state_, "rolling back", timeout.value_or(state_->options.timeout));
  auto after_current = [operation, scope, version](std::vector<Answer>& newest) {
    const v1::Response& current = newest[0].response;
    if (version == 0 || version > current.step() || current.placements().empty()) {
      return operation->Fail(NotFound(Quote(scope), " has no version ", version, "; its newest is ",
                                      current.placements().empty() ? 0 : current.step()));
    }
    operation->Round(AskForVersion(operation->client(), scope, version),
                     [operation, scope, current](std::vector<Answer>& wanted) {
                       PublishCopy(operation, scope, wanted[0].response, current);
                     });
  };
  state_->store_order.Run(operation, {WriteOrder::KeyOf(scope)}, true, Fence(nullptr),
                          [operation, scope, after_current] {
                            operation->Round(AskForVersion(operation->client(), scope, 0),
                                             after_current);
                            return absl::OkStatus();
                          });
  return Pending(operation);
}

}  // namespace sluice
