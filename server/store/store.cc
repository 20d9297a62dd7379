#include "server/store/store.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "core/status.h"
#include "core/text.h"
#include "core/thread/parallel.h"
#include "server/store/part_builder.h"
#include "server/store/part_reader.h"

namespace sluice {

using enum CommitPoint::Extent;

Store::Store(const Dependencies& with)
    : resources_(with.resources),
      commit_point_(with.commit_point),
      waiting_(with.waiting),
      workers_(with.workers),
      step_(with.step),
      takes_checkpoints_(with.takes_checkpoints),
      uploads_(resources_, with.instance),
      earlier_(takes_checkpoints_, with.index, uploads_),
      variables_(resources_.budget, waiting_, earlier_),
      publications_(resources_.budget, waiting_, earlier_),
      review_(takes_checkpoints_, commit_point_, uploads_, earlier_, variables_, publications_),
      barriers_(waiting_),
      teams_({resources_.budget, commit_point_, waiting_, barriers_, uploads_, publications_,
              with.instance}) {}

absl::Status Store::CommitWrite(Call& call, const Placements& staged,
                                CommitPoint::Prepare prepare) {
  v1::Response& response = call.reply.response;
  std::set<uint64_t> uploads;
  for (const v1::Placement& placement : staged) uploads.insert(placement.upload());
  return commit_point_.CommitCall(kNames, call, [&]() -> absl::StatusOr<Change> {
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
      CommitWrite(*call, put.staged, [&] { return variables_.PreparePut(put, response); });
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
  call->Finish(CommitWrite(*call, {}, [&]() -> absl::StatusOr<Change> {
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
  if (!stage.writer) return call->Finish(Stage(std::array{call.get()}));
  // No scope's name begins with a line break.
  const std::vector<CallPtr> calls =
      barriers_.Arrive(Cat('\n', stage.upload), *stage.writer, call, "send its slices");
  if (calls.empty()) return;
  // The upload is writer 0's, as if that had sent all of it.
  std::vector<Call*> writers = {calls[0].get()};
  auto& joint = std::get<StageCommand>(calls[0]->command);
  for (size_t i = 1; i < calls.size(); ++i) {
    writers.push_back(calls[i].get());
    std::ranges::move(std::get<StageCommand>(calls[i]->command).pieces,
                      std::back_inserter(joint.pieces));
  }
  const absl::Status status = Stage(writers);
  for (const CallPtr& one : calls) one->Finish(status);
}

absl::Status Store::Stage(Journal::Calls calls) {
  const Caller& caller = calls[0]->caller;
  auto& stage = std::get<StageCommand>(calls[0]->command);
  v1::Response& response = calls[0]->reply.response;
  ASSIGN_OR_RETURN(Uploads::Parts parts, BuildParts(stage, uploads_, resources_));
  const bool at_home = IsHomeOfSubject(caller, stage.subject);
  RETURN_IF_ERROR(commit_point_.CommitCalls(kNames, calls, [&] {
    return uploads_.PrepareStage(stage, caller.client, at_home, std::move(parts));
  }));
  if (takes_checkpoints_ && caller.server_count > 1)
    (*response.add_saved() = uploads_.Report(stage.subject)).set_server(caller.server_index);
  return absl::OkStatus();
}

void Store::Serve(const CallPtr& call, JoinCommand& join) { teams_.Serve(call, join.request); }

void Store::ClientLost(uint64_t client) {
  if (barriers_.empty() && teams_.empty()) return;
  workers_.Post({}, [this, client] {
    barriers_.ClientLost(client);
    teams_.ClientLost(client);
  });
}

void Store::Serve(const CallPtr& call, FetchCommand& fetch) {
  const bool slow = std::ranges::any_of(fetch.parts, [&](const FetchCommand::Part& part) {
    return part.upload != 0 && (part.box || fetch.base != 0 || uploads_.IsSlowToRead(part.upload));
  });
  if (!slow) return call->Finish(Fetch(fetch, nullptr, call->reply));
  call->RunOn(workers_, {Work::kUnbounded, fetch.has_parameters()},
              [this, call, &fetch] { call->Finish(Fetch(fetch, &resources_.pool, call->reply)); });
}

absl::Status Store::Fetch(const FetchCommand& fetch, ThreadPool* pool, Reply& reply) {
  std::vector<absl::StatusOr<FetchedPart>> staged(fetch.parts.size());
  RunTasks(pool, std::ssize(staged), [&](int64_t i) {
    if (fetch.parts[i].upload != 0)
      staged[i] = FetchPart(fetch, fetch.parts[i], uploads_, resources_);
    return absl::OkStatus();
  }).IgnoreError();
  const CommitPoint::Locks one_step =
      fetch.has_parameters() ? commit_point_.Lock(kParameters) : CommitPoint::Locks();
  reply.response.set_step(step_());
  for (size_t i = 0; i < staged.size(); ++i) {
    const FetchCommand::Part& part = fetch.parts[i];
    if (part.upload != 0) {
      if (absl::IsNotFound(staged[i].status())) reply.response.set_lost(part.upload);
      RETURN_IF_ERROR(staged[i].status());
      if (!staged[i]->value) continue;
      reply.values.push_back({part.name, *std::move(staged[i]->value)});
      reply.response.add_versions(staged[i]->changed);
      if (fetch.base != 0) reply.response.add_checksums(staged[i]->checksum);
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
  call->Finish(commit_point_.CommitCall(kNames, *call, [&]() -> Change {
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
  const uint64_t upload = UploadOfVersion(publish.staged);
  const absl::Status status = CommitWrite(
      *call, publish.staged, [&] { return publications_.PreparePublish(publish, response); });
  if (status.ok()) {
    publications_.WakeFollowers(publish.scope);
    teams_.Committed(publish.scope, upload);
  }
  call->Finish(status);
}

void Store::Serve(const CallPtr& call, FollowCommand& follow) {
  const absl::StatusOr<bool> ready = publications_.Follow(call, follow, Again<FollowCommand>());
  if (!ready.ok() || *ready) call->Finish(ready.status());
}

void Store::Serve(const CallPtr& call, ReviewCommand& review) {
  review_.Serve(*call, review.request);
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

void Store::ExportLive(ServerImage& image, v1::CopyState& state) const {
  variables_.ExportLive(state);
  uploads_.ExportLive(state);
  // Otherwise their values would stay in the file, which a backup does not keep.
  for (UploadImage& upload : image.uploads) upload.superseded = false;
}

void Store::ImportLive(const ServerImage& image, const v1::CopyState& state) {
  last_commit_ = image.commits;
  variables_.ImportLive(state);
  uploads_.ImportLive(state);
}

void Store::Clear() {
  variables_.Clear();
  publications_.Clear();
  earlier_.Clear();
  uploads_.Clear();
}

}  // namespace sluice
