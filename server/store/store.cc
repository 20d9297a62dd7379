#include "server/store/store.h"

#include <algorithm>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

using enum CommitPoint::Extent;

Store::Store(CommitPoint& commit_point, WaitQueue& waiting, Workers& workers,
             std::function<uint64_t()> step)
    : commit_point_(commit_point),
      waiting_(waiting),
      workers_(workers),
      step_(std::move(step)),
      variables_(waiting),
      publications_(waiting) {}

absl::Status Store::CommitWrite(v1::Response& response,
                                absl::FunctionRef<absl::StatusOr<Change>()> prepare) {
  return commit_point_.Commit(kNames, [&]() -> absl::StatusOr<Change> {
    ASSIGN_OR_RETURN(Change change, prepare());
    return [this, &response, change = std::move(change)]() mutable {
      change();
      response.set_commit(++writes_);
    };
  });
}

template <typename Parked>
WaitQueue::Resume Store::Again() {
  return [this](const CallPtr& call) {
    call->RunOn(workers_, WorkOf(call->command, size()),
                [this, call] { Serve(call, std::get<Parked>(call->command)); });
  };
}

void Store::Serve(const CallPtr& call, PutCommand& put) {
  v1::Response& response = call->reply.response;
  const absl::Status status =
      CommitWrite(response, [&] { return variables_.PreparePut(put, response); });
  if (status.ok() && waiting_.size() > 0) {
    for (const NamedVariable& value : put.values) variables_.WakeWaitersFor(value.name);
    for (const v1::Placement& staged : put.staged) variables_.WakeWaitersFor(staged.shape().name());
  }
  call->Finish(status);
}

void Store::Serve(const CallPtr& call, GetCommand& get) {
  Variables::FoundParameters parameters;
  const absl::StatusOr<bool> ready = variables_.Collect(call, get, Again<GetCommand>(), parameters);
  if (!ready.ok()) return call->Finish(ready.status());
  if (!*ready) return;
  if (parameters.empty()) return call->Finish();
  call->RunOn(workers_, {.locks_parameters = true},
              [this, call, parameters = std::move(parameters)] {
                call->Finish(ReadParameters(parameters, call->reply));
              });
}

absl::Status Store::ReadParameters(const Variables::FoundParameters& parameters, Reply& reply) {
  const CommitPoint::Locks one_step = commit_point_.Lock(kParameters);
  for (const auto& [index, parameter] : parameters) {
    uint64_t steps = 0;
    ASSIGN_OR_RETURN(reply.values[index].value, parameter->Read(&steps));
    reply.response.set_versions(static_cast<int>(index), DeclaredParameter::VersionAfter(steps));
  }
  return absl::OkStatus();
}

void Store::Serve(const CallPtr& call, ListCommand& list) {
  Placements& placements = *call->reply.response.mutable_placements();
  {
    const CommitPoint::Locks one_moment = commit_point_.Lock(kNames);
    variables_.List(list.scope, placements);
    publications_.List(list.scope, placements);
  }
  for (v1::Placement& placement : placements) placement.mutable_shape()->clear_lod();
  call->Finish();
}

void Store::Serve(const CallPtr& call, DeleteCommand& command) {
  v1::Response& response = call->reply.response;
  call->Finish(CommitWrite(response, [&]() -> absl::StatusOr<Change> {
    ASSIGN_OR_RETURN(Change remove, variables_.PrepareDelete(command, response));
    if (!command.scope) return remove;
    return [remove = std::move(remove),
            drop = publications_.PrepareDrop(command.name, response)]() mutable {
      remove();
      drop();
    };
  }));
}

void Store::Serve(const CallPtr& call, StageCommand& stage) {
  // Comparing can take long and needs no lock, so it comes before the commit point.
  Uploads::Parts parts = uploads_.CompareWithBase(stage);
  call->Finish(commit_point_.Commit(
      kNames, [&] { return uploads_.PrepareStage(stage, call->caller.client, std::move(parts)); }));
}

void Store::Serve(const CallPtr& call, FetchCommand& fetch) {
  call->Finish(Fetch(fetch, call->reply));
}

absl::Status Store::Fetch(const FetchCommand& fetch, Reply& reply) {
  const CommitPoint::Locks one_step =
      fetch.has_parameters() ? commit_point_.Lock(kParameters) : CommitPoint::Locks();
  reply.response.set_step(step_());
  for (const FetchCommand::Part& part : fetch.parts) {
    if (part.upload != 0) {
      RETURN_IF_ERROR(uploads_.Read(part, fetch.since, reply));
      continue;
    }
    const absl::StatusOr<ParameterPtr> found = variables_.FindParameter(part.name);
    if (!found.ok()) return NotFound("this server has no part of ", Quote(part.name));
    uint64_t steps = 0;
    ASSIGN_OR_RETURN(Variable value, (*found)->Read(&steps));
    reply.response.add_versions(DeclaredParameter::VersionAfter(steps));
    reply.values.push_back({part.name, std::move(value)});
  }
  return absl::OkStatus();
}

void Store::Serve(const CallPtr& call, SettleCommand& settle) {
  call->Finish(commit_point_.Commit(kNames, [&] { return uploads_.PrepareSettle(settle); }));
}

void Store::Serve(const CallPtr& call, PublishCommand& publish) {
  const absl::Status status =
      CommitWrite(call->reply.response, [&] { return publications_.PreparePublish(publish); });
  if (status.ok()) publications_.WakeFollowers(publish.scope);
  call->Finish(status);
}

void Store::Serve(const CallPtr& call, FollowCommand& follow) {
  const absl::StatusOr<bool> ready = publications_.Follow(call, follow, Again<FollowCommand>());
  if (!ready.ok() || *ready) call->Finish(ready.status());
}

void Store::Export(ServerImage& image) const {
  image.commits = writes_;
  variables_.Export(image);
  publications_.Export(image);
  image.uploads = uploads_.Export();
}

void Store::Import(const ServerImage& image) {
  writes_ = std::max<uint64_t>(writes_, image.commits);
  variables_.Import(image);
  publications_.Import(image);
  uploads_.Import(image.uploads);
}

void Store::Clear() {
  variables_.Clear();
  publications_.Clear();
  uploads_.Clear();
}

}  // namespace sluice
