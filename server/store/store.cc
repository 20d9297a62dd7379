#include "server/store/store.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

using enum CommitPoint::Extent;

Store::Store(const Dependencies& with)
    : commit_point_(with.commit_point),
      waiting_(with.waiting),
      workers_(with.workers),
      step_(with.step),
      takes_checkpoints_(with.takes_checkpoints),
      uploads_(with.budget, with.instance),
      earlier_(takes_checkpoints_, with.index, uploads_),
      variables_(with.budget, waiting_, earlier_),
      publications_(with.budget, waiting_, earlier_),
      review_(takes_checkpoints_, commit_point_, uploads_, earlier_, variables_, publications_) {}

absl::Status Store::CommitWrite(v1::Response& response, const Placements& staged,
                                absl::FunctionRef<absl::StatusOr<Change>()> prepare) {
  std::set<uint64_t> uploads;
  for (const v1::Placement& placement : staged) uploads.insert(placement.upload());
  return commit_point_.Commit(kNames, [&]() -> absl::StatusOr<Change> {
    for (const uint64_t upload : uploads) RETURN_IF_ERROR(uploads_.CheckCommit(upload));
    ASSIGN_OR_RETURN(Change change, prepare());
    return [this, &response, &uploads, change = std::move(change)]() mutable {
      change();
      ++writes_;
      response.set_commit(++last_commit_);
      for (const uint64_t upload : uploads) uploads_.Commit(upload, response.commit());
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
      CommitWrite(response, put.staged, [&] { return variables_.PreparePut(put, response); });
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
  call->Finish(CommitWrite(response, {}, [&]() -> absl::StatusOr<Change> {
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
  absl::StatusOr<Uploads::Parts> parts = uploads_.CompareWithBase(stage);
  if (!parts.ok()) return call->Finish(parts.status());
  const Caller& caller = call->caller;
  const bool at_home = IsHomeOfSubject(caller, stage.subject);
  const absl::Status status = commit_point_.Commit(kNames, [&] {
    return uploads_.PrepareStage(stage, caller.client, at_home, *std::move(parts));
  });
  if (takes_checkpoints_ && caller.server_count > 1) {
    (*call->reply.response.add_saved() = uploads_.Report(stage.subject))
        .set_server(caller.server_index);
  }
  call->Finish(status);
}

void Store::Serve(const CallPtr& call, FetchCommand& fetch) {
  const auto serve = [this, call, &fetch] { call->Finish(Fetch(fetch, call->reply)); };
  const bool reads_disk = takes_checkpoints_ && std::any_of(fetch.parts.begin(), fetch.parts.end(),
                                                            [this](const FetchCommand::Part& part) {
                                                              return uploads_.IsOnDisk(part.upload);
                                                            });
  reads_disk ? call->RunOn(workers_, {Work::kUnbounded}, serve) : serve();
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
  bool changed_a_part = false;
  call->Finish(commit_point_.Commit(kNames, [&]() -> Change {
    Change change = uploads_.PrepareSettle(settle, changed_a_part);
    if (change == nullptr) return nullptr;
    return [this, &changed_a_part, change = std::move(change)]() mutable {
      change();
      changed_parts_ += changed_a_part;
    };
  }));
}

void Store::Serve(const CallPtr& call, PublishCommand& publish) {
  v1::Response& response = call->reply.response;
  const absl::Status status = CommitWrite(
      response, publish.staged, [&] { return publications_.PreparePublish(publish, response); });
  if (status.ok()) publications_.WakeFollowers(publish.scope);
  call->Finish(status);
}

void Store::Serve(const CallPtr& call, FollowCommand& follow) {
  const absl::StatusOr<bool> ready = publications_.Follow(call, follow, Again<FollowCommand>());
  if (!ready.ok() || *ready) call->Finish(ready.status());
}

void Store::Serve(const CallPtr& call, ReviewCommand& review) {
  review_.Serve(call->caller, review.request, call->reply.response);
  call->Finish();
}

void Store::WakeAllWaiters() {
  waiting_.WakeAllNames();
  variables_.WakeWaitersForUpdates();
}

void Store::Export(ServerImage& image) const {
  image.commits = last_commit_;
  variables_.Export(image);
  publications_.Export(image);
  earlier_.Export(image);
  image.uploads = uploads_.Export();
}

absl::StatusOr<Change> Store::PrepareImport(const ServerImage& image) {
  std::array<Change, 3> changes;
  ASSIGN_OR_RETURN(changes[0], variables_.PrepareImport(image));
  ASSIGN_OR_RETURN(changes[1], publications_.PrepareImport(image));
  ASSIGN_OR_RETURN(changes[2], uploads_.PrepareImport(image));
  return [this, &image, changes = std::move(changes)]() mutable {
    last_commit_ = std::max<uint64_t>(last_commit_, image.commits);
    for (Change& change : changes) change();
    earlier_.Import(image);
  };
}

void Store::Clear() {
  variables_.Clear();
  publications_.Clear();
  earlier_.Clear();
  uploads_.Clear();
}

}  // namespace sluice
