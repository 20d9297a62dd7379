#include "client/training/step.h"

#include <algorithm>

#include "client/training/geo_worker.h"
#include "client/training/step_plan.h"
#include "core/path.h"
#include "core/status.h"
#include "core/text.h"
#include "transport/messages/declarations.h"

namespace sluice {
namespace {

using internal::ClientState;

std::vector<std::string> PushedNames(const Step& step) {
  std::vector<std::string> names;
  names.reserve(step.gradients.size());
  for (const NamedVariable& gradient : step.gradients) names.push_back(gradient.name);
  return names;
}

std::vector<std::string> ReadNames(const Step& step) {
  std::vector<std::string> names = step.reads.parameters;
  for (const RowLookup& lookup : step.reads.rows) names.push_back(lookup.table);
  return names;
}

std::vector<std::string> WithoutLayout(ClientState& client, std::vector<std::string> names) {
  std::erase_if(names, [&](const std::string& name) { return client.FindLayout(name) != nullptr; });
  return names;
}

Destination DestinationOf(const Step& step) {
  return {step.into, step.options.place, step.options.in_place};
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

// Returns the error of a failed push, and says in it whether the servers took the gradients.
absl::Status PushError(const ClientState& client, const Answer& failed) {
  // After these errors the trainer has to resume, which tells it which steps were taken.
  if (absl::IsAborted(failed.status) || absl::IsDataLoss(failed.status)) return failed.status;
  if (failed.never_sent) return failed.status;
  const bool taken = failed.response.pushed();
  if (!taken && failed.from_server && client.servers() == 1) return failed.status;
  return {failed.status.code(),
          Cat(failed.status.message(), "; the gradients ", taken ? "were" : "may have been",
              " taken, so do not push them again")};
}

absl::Status SendStep(const OperationPtr& operation, const std::shared_ptr<Step>& step,
                      int torn_reads = 0) {
  ClientState& client = operation->client();
  if (step->pushes) RETURN_IF_ERROR(client.lost_step());
  auto plan = std::make_shared<StepPlan>(client, DestinationOf(*step));
  RETURN_IF_ERROR(plan->AddGradients(std::exchange(step->gradients, {})));
  for (const std::string& name : step->reads.parameters) RETURN_IF_ERROR(plan->AddPull(name));
  for (const RowLookup& lookup : step->reads.rows) RETURN_IF_ERROR(plan->AddLookup(lookup));

  // Whether all servers are known to have taken the push, or all to have refused it.
  auto certain = std::make_shared<std::atomic<bool>>(false);
  if (step->pushes && client.mode() == Mode::kSync) {
    operation->AtEnd([&client, certain](const absl::Status& status) {
      if (!*certain) client.LoseStep(status);
    });
    // A server that is stopping has saved this step, so the others must get it too. Its ABORTED
    // therefore does not cancel the requests to them at once.
    operation->set_patience(absl::Milliseconds(client.job.heartbeat_timeout_ms()));
  }
  auto on_answers = [operation, step, plan, certain, torn_reads](std::vector<Answer>& answers) {
    *certain = true;
    // The servers may answer from different steps. That cannot happen to a trainer that takes part
    // in the step, but it can to any other reader, which then reads again.
    const bool one_step = std::all_of(answers.begin(), answers.end(), [&](const Answer& answer) {
      return answer.response.step() == answers[0].response.step();
    });
    if (!one_step) {
      if (step->pushes || torn_reads == internal::kMaxTornReads) {
        return operation->Fail(internal::StepsDiffer());
      }
      if (absl::Status again = SendStep(operation, step, torn_reads + 1); !again.ok())
        operation->Fail(again);
      return;
    }
    operation->Succeed([&](auto& versions) { return plan->Deliver(answers, versions); });
  };
  auto on_error = [operation, certain, pushes = step->pushes](const Answer& failed) {
    *certain = failed.never_sent || (failed.from_server && operation->client().servers() == 1 &&
                                     !absl::IsDeadlineExceeded(failed.status));
    operation->Fail(pushes ? PushError(operation->client(), failed) : failed.status);
  };
  operation->Round(plan->Requests(SettingsOf(client, *step)), on_answers, on_error);
  return absl::OkStatus();
}

}  // namespace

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
  if (client.job.trainers() == 0) {
    return FailedPrecondition("the servers are a plain store; start them with --trainers to train");
  }
  const OperationPtr asking = Operation::Start(
      client, "finding parameters", std::min(operation.remaining(), client.options.timeout));
  operation.AtEnd([asking](const absl::Status&) { asking->Cancel(); });
  asking->Round(std::move(homes.exchanges()), [asking, &client](std::vector<Answer>& answers) {
    for (const Answer& answer : answers) {
      for (const v1::Placement& found : answer.response.placements()) {
        if (found.trainable() && found.parts() > 0 && found.parts() <= client.servers()) {
          client.AddLayout(found);
        }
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
  const Destination destination = DestinationOf(step);
  for (const std::string& name : step.reads.parameters) destination.Protect(name, fence);
  for (const RowLookup& lookup : step.reads.rows) {
    fence.Cover(lookup.ids.place());
    destination.Protect(lookup.output, fence);
  }
  const OperationPtr operation = Operation::Start(
      client, step.pushes ? "push" : "pull", step.options.timeout.value_or(client.StepTimeout()));
  if (client.geo != nullptr && !step.skips_geo) {
    client.geo->Start(operation, std::move(fence), std::move(step));
    return Pending(operation);
  }
  const std::vector<std::string> pushed = WithoutLayout(client, PushedNames(step));
  const std::vector<std::string> read = WithoutLayout(client, ReadNames(step));
  client.training_order.Run(
      operation, std::move(fence), !pushed.empty() || !read.empty(),
      [operation, pushed, read, shared = std::make_shared<Step>(std::move(step))] {
        RETURN_IF_ERROR(FetchLayouts(*operation, pushed, false));
        RETURN_IF_ERROR(FetchLayouts(*operation, read, true));
        return SendStep(operation, shared);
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
