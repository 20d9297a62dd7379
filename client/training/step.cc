#include "client/training/step.h"

#include <algorithm>

#include "client/call/whole_step.h"
#include "client/training/geo_worker.h"
#include "client/training/step_plan.h"
#include "client/training/streaming.h"
#include "core/path.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

using internal::ClientState;

constexpr absl::Duration kPauseForFollower = absl::Milliseconds(5);
constexpr absl::Duration kPatienceForFollower = absl::Seconds(2);

std::vector<std::string> PushedNames(const Step& step) {
  std::vector<std::string> names;
  names.reserve(step.gradients.size());
  for (const NamedVariable& gradient : step.gradients) names.push_back(gradient.name);
  for (const BagGradient& gradient : step.bag_gradients) names.push_back(gradient.name);
  return names;
}

std::vector<std::string> WithoutLayout(ClientState& client, std::vector<std::string> names) {
  std::erase_if(names, [&](const std::string& name) { return client.IsSureOfLayout(name); });
  return names;
}

bool IsParameterOn(const ClientState& client, const v1::Placement& found) {
  return found.trainable() && found.parts() > 0 && found.parts() <= client.servers();
}

bool MayComeOfOldLayout(const absl::Status& status) {
  return absl::IsNotFound(status) || absl::IsInvalidArgument(status) ||
         absl::IsOutOfRange(status) || absl::IsDataLoss(status);
}

v1::Train SettingsOf(const ClientState& client, const Step& step) {
  v1::Train train;
  train.set_end_step(step.pushes && step.options.end_step);
  if (train.end_step()) train.set_position(step.options.position);
  train.set_samples(step.options.samples);
  // Only a trainer's lookups create rows.
  train.set_read_only(step.options.read_only || !client.options.rank);
  train.set_dtype(static_cast<int>(client.options.wire_dtype));
  return train;
}

// Servers that follow checkpoints reach the next one at different times, and one may have no room
// for it at all. A lookup waits a little for them, and then takes each row from the one that its
// server has.
bool TakesMixedRows(const Operation& operation, const Step& step, uint64_t oldest) {
  ClientState& client = operation.client();
  if (!client.job.follows_checkpoints() || !step.reads.parameters.empty()) return false;
  if (operation.elapsed() > std::min(kPatienceForFollower, operation.remaining()))
    client.lagging_at = oldest + 1;
  return client.lagging_at == oldest + 1;
}

// `torn` is null at the first attempt. A later one only reads.
absl::Status SendStep(const OperationPtr& operation, const std::shared_ptr<Step>& step,
                      std::shared_ptr<WholeStepReader> torn = nullptr, uint64_t at_step = 0) {
  ClientState& client = operation->client();
  if (step->pushes) RETURN_IF_ERROR(client.lost_step());
  auto plan = std::make_shared<StepPlan>(client);
  RETURN_IF_ERROR(plan->AddGradients(*step));
  RETURN_IF_ERROR(plan->AddReads(*step));

  auto on_answers = [operation, step, plan, torn = std::move(torn)](std::vector<Answer>& answers) {
    for (const Answer& answer : answers) {
      for (const v1::Placement& changed : answer.response.placements())
        operation->client().AddLayout(changed);
    }
    const auto [oldest, newest] = std::ranges::minmax_element(
        answers, {}, [](const Answer& answer) { return answer.response.step(); });
    if (answers.empty() || oldest->response.step() == newest->response.step() ||
        step->leaves_early != nullptr ||
        TakesMixedRows(*operation, *step, oldest->response.step())) {
      return operation->Succeed(
          [&](auto& versions) { return plan->Deliver(answers, *step, versions); });
    }
    if (step->pushes) {
      return operation->Fail(
          DataLoss("the servers stand at different steps, so a trainer died halfway through a ",
                   "push; `sluice status` shows them"));
    }
    if (operation->client().job.follows_checkpoints() && step->reads.parameters.empty()) {
      return operation->Later(kPauseForFollower, [operation, step] {
        if (const absl::Status status = SendStep(operation, step, nullptr, 0); !status.ok())
          operation->Fail(status);
      });
    }
    const auto reader = torn != nullptr ? torn : std::make_shared<WholeStepReader>();
    reader->Retry(operation, oldest->response.step(), newest->response.step(),
                  [operation, step, reader](uint64_t wanted) {
                    const absl::Status status = SendStep(operation, step, reader, wanted);
                    if (!status.ok()) operation->Fail(status);
                  });
  };
  const bool may_stream = step->pushes && !step->reads.parameters.empty();
  std::vector<Buffer> destinations = may_stream ? plan->Destinations() : std::vector<Buffer>();
  std::vector<Exchange> exchanges = plan->Requests(SettingsOf(client, *step));
  AllowEarlyAnswers(*operation, *step, std::move(destinations), exchanges);
  for (Exchange& exchange : exchanges) {
    exchange.request.set_at_step(at_step);
    // An early lookup may give rows of any age, and must not hold up the pushes after it.
    exchange.request.set_ordered(step->leaves_early == nullptr);
  }
  if (step->pushes) {
    SendPush(operation, std::move(exchanges), plan->costs(), step->refused, on_answers);
  } else {
    operation->Round(std::move(exchanges), on_answers);
  }
  return absl::OkStatus();
}

// A step that only completes early lookups may need no more than a small call.
absl::Status ConfirmOrSendStep(const OperationPtr& operation, const std::shared_ptr<Step>& step) {
  if (step->completes_early.empty() || step->expects_changes || !step->reads.rows.empty())
    return SendStep(operation, step);
  const bool read_only = SettingsOf(operation->client(), *step).read_only();
  EarlyLookup::Confirm(operation, step->completes_early, read_only, [=](bool all_current) {
    if (all_current) return operation->Succeed();
    if (const absl::Status status = SendStep(operation, step); !status.ok())
      operation->Fail(status);
  });
  return absl::OkStatus();
}

}  // namespace

std::vector<std::string> ReadNames(const Step& step) {
  std::vector<std::string> names = step.reads.parameters;
  for (const RowLookup& lookup : step.reads.rows) names.push_back(lookup.table);
  return names;
}

absl::Status FetchLayouts(Operation& operation, const std::vector<std::string>& names, bool wait) {
  ClientState& client = operation.client();
  internal::ByServer homes(client);
  for (const std::string& name : WithoutLayout(client, names)) {
    RETURN_IF_ERROR(CheckPath(name));
    v1::Get& get = *homes[client.map.HomeOf(name)].request.mutable_get();
    get.add_names(name);
    get.set_min_version(wait ? 1 : 0);
    get.set_placements_only(true);
  }
  if (homes.exchanges().empty()) return absl::OkStatus();
  if (client.job.trainers() == 0 && !client.job.follows_checkpoints()) {
    return FailedPrecondition("the servers are a plain store; start them with --trainers to train");
  }
  const OperationPtr asking = Operation::Start(
      client, "finding parameters", std::min(operation.remaining(), client.options.timeout));
  operation.WaitsFor(asking);
  asking->Round(std::move(homes.exchanges()), [asking, &client](std::vector<Answer>& answers) {
    for (const Answer& answer : answers) {
      for (const v1::Placement& found : answer.response.placements()) {
        if (IsParameterOn(client, found)) client.AddLayout(found);
      }
    }
    asking->Succeed();
  });
  const absl::Status status = Pending(asking).Wait();
  if (absl::IsNotFound(status)) return NotFound(status.message(), "; declare it first");
  RETURN_IF_ERROR(status);
  const std::vector<std::string> unknown = WithoutLayout(client, names);
  if (unknown.empty()) return absl::OkStatus();
  return FailedPrecondition(Quote(unknown[0]), " is not a parameter declared on these ",
                            client.servers(), " servers");
}

absl::StatusOr<ClientState::Layout> LocateParameter(ClientState& client, const std::string& name) {
  std::vector<Exchange> ask = {{client.map.HomeOf(name)}};
  ask[0].request.mutable_get()->add_names(name);
  ask[0].request.mutable_get()->set_placements_only(true);
  const auto answers =
      RunRound(client, "finding parameters", client.options.timeout, std::move(ask));
  if (absl::IsNotFound(answers.status())) return nullptr;
  RETURN_IF_ERROR(answers.status());
  for (const v1::Placement& found : (*answers)[0].response.placements()) {
    if (IsParameterOn(client, found) && found.shape().name() == name) {
      return std::make_shared<const v1::Placement>(found);
    }
  }
  return nullptr;
}

Pending StartStep(ClientState& client, Step step) {
  if (step.pushes && !client.options.rank) {
    return internal::Finished(FailedPrecondition("this client has no rank, so it cannot push"));
  }
  if (step.options.samples < 0) {
    return internal::Finished(InvalidArgument("samples is ", step.options.samples));
  }
  if (const size_t size = step.options.position.size();
      size > kMaxPositionBytes && !step.skips_geo) {
    return internal::Finished(
        InvalidArgument("the position has ", size, " bytes; the limit is ", kMaxPositionBytes));
  }
  Fence fence(step.options.stream);
  fence.Cover(step.gradients);
  for (const BagGradient& gradient : step.bag_gradients) fence.Cover(gradient.rows.place());
  const Destination destination = step.destination();
  for (const std::string& name : step.reads.parameters) destination.Protect(name, fence);
  for (const RowLookup& lookup : step.reads.rows) {
    fence.Cover(lookup.ids.place());
    destination.Protect(lookup.output, fence);
  }
  // The caller of a push that does not end its step has more to compute meanwhile.
  if (!step.pushes || step.options.end_step) fence.DropIfPassed();
  const OperationPtr operation =
      Operation::Start(client, step.pushes ? "push" : "pull",
                       step.options.timeout.value_or(client.TrainingTimeout()));
  operation->AtEnd([&client](const absl::Status& status) {
    if (MayComeOfOldLayout(status)) client.DoubtLayouts();
  });
  if (client.geo != nullptr && !step.skips_geo) {
    client.geo->Start(operation, std::move(fence), std::move(step));
    return Pending(operation);
  }
  // A geo exchange names only what its trainer has declared, and must not be given up because one
  // of those was dropped.
  std::vector<std::string> pushed, read;
  if (!step.skips_geo || !step.pushes) {
    pushed = WithoutLayout(client, PushedNames(step));
    read = WithoutLayout(client, ReadNames(step));
  }
  client.training_order.Run(
      operation, std::move(fence), !pushed.empty() || !read.empty(),
      [operation, pushed, read, shared = std::make_shared<Step>(std::move(step))] {
        RETURN_IF_ERROR(FetchLayouts(*operation, pushed, false));
        // An early lookup that waited would hold up the calls after it, for rows that may go
        // unused.
        RETURN_IF_ERROR(FetchLayouts(*operation, read, shared->leaves_early == nullptr));
        return ConfirmOrSendStep(operation, shared);
      });
  return Pending(operation);
}

Pending Client::Push(std::vector<NamedVariable> gradients, const StepOptions& options) {
  return PushPull(std::move(gradients), {}, Scope(), options);
}

Pending Client::Pull(Reads reads, const Scope& into, const StepOptions& options) {
  return StartStep(*state_, {false, {}, std::move(reads), into, options});
}

Pending Client::PushPull(std::vector<NamedVariable> gradients, Reads reads, const Scope& into,
                         const StepOptions& options) {
  return StartStep(*state_, {true, std::move(gradients), std::move(reads), into, options});
}

Pending Client::PushPull(std::vector<NamedVariable> gradients, const Scope& into,
                         const StepOptions& options) {
  Reads reads;
  for (const NamedVariable& gradient : gradients) {
    if (std::holds_alternative<LoDTensor>(gradient.value))
      reads.parameters.push_back(gradient.name);
  }
  return PushPull(std::move(gradients), std::move(reads), into, options);
}

}  // namespace sluice
