// How the servers of a synchronous job come to begin one run from one checkpoint. A trainer's
// client leads them through it: see client/recovery/recovery.cc.

#include <algorithm>

#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/manager.h"

namespace sluice::checkpoint {
namespace {

using Round = sluice::v1::Resume;

// Far beyond any job, and far from overflow.
constexpr uint64_t kMostRuns = uint64_t{1} << 60;

absl::StatusOr<PartNames> ParseParts(const Round& resume) {
  PartNames parts;
  for (const std::string& file : resume.files()) {
    const std::optional<PartName> part = PartName::Parse(file);
    if (!part) return InvalidArgument(Quote(file), " is not the name of a checkpoint's file");
    if (!part->in_step) return PartNames();
    if (part->seat != ServerIndex{static_cast<int>(parts.size()), resume.files_size()}) {
      return InvalidArgument("the files do not make one checkpoint");
    }
    parts.push_back(*part);
  }
  return parts;
}

}  // namespace

void CheckpointManager::Resume(const CallPtr& call) {
  const Round::Phase phase = call->request.resume().phase();
  if (phase != Round::BEGIN && phase != Round::FOLLOW && phase != Round::SAVE) {
    return AnswerResume(call);
  }
  auto on_worker = [this](const CallPtr& woken) {
    const absl::Status status = ChangeRun(woken->request.resume());
    status.ok() ? AnswerResume(woken) : woken->Finish(status);
  };
  auto explain = [](const Call& late) {
    return DeadlineExceeded("the server is still busy with a checkpoint after ",
                            FormatSeconds(late.timeout));
  };
  absl::Status status = engine_.steps.Resume(*call);
  if (status.ok() && engine_.options.mode != Mode::kSync) {
    status = FailedPrecondition("only a synchronous job has runs");
  }
  if (status.ok()) status = engine_.room.Park(kRunTopic, {call, on_worker, explain});
  status.ok() ? Poke() : call->Finish(status);
}

void CheckpointManager::AnswerResume(const CallPtr& call) {
  call->reply.response.clear_standing();
  const absl::Status status = engine_.steps.Resume(*call);
  {
    MutexLock lock(mutex_);
    for (const PartName& part : origin_) {
      call->reply.response.mutable_standing()->add_files(part.ToString());
    }
  }
  call->Finish(status);
}

absl::Status CheckpointManager::ChangeRun(const Round& resume) {
  if (std::max(resume.run(), resume.above()) > kMostRuns) return InvalidArgument("no such run");
  const ServerIndex seat = engine_.seat.get();
  if (!seat.known()) return FailedPrecondition("the client has not said where this server stands");
  if (resume.phase() == Round::BEGIN) return BeginRun(resume, seat);
  if (resume.phase() == Round::FOLLOW) return FollowRun(resume, seat);
  return SaveBeforeLeaving(resume, seat);
}

absl::Status CheckpointManager::BeginRun(const Round& resume, ServerIndex seat) {
  const uint64_t current = engine_.steps.run_state().run;
  if (current != resume.run()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  const uint64_t run = std::max({catalog.LastRun(), resume.above(), current}) + 1;
  ASSIGN_OR_RETURN(const PartNames parts, catalog.Newest(seat));
  if (!Holds(parts))
    return Load(seat, run, [&] { return RestoreNewest(folder_, seat, engine_.budget); });
  // Another server may have found the only checkpoint damaged.
  if (parts.empty()) RETURN_IF_ERROR(RestoreNewest(folder_, seat, engine_.budget).status());
  engine_.steps.BeginRun(run);
  return absl::OkStatus();
}

absl::Status CheckpointManager::FollowRun(const Round& resume, ServerIndex seat) {
  ASSIGN_OR_RETURN(PartNames parts, ParseParts(resume));
  if (resume.run() <= engine_.steps.run_state().run) return absl::OkStatus();
  if (parts.empty()) {
    // Parts that stand alone need no agreement.
    ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
    ASSIGN_OR_RETURN(parts, catalog.Newest(seat));
    if (!parts.empty() && parts[0].in_step) parts.clear();
  }
  if (!Holds(parts)) {
    return Load(seat, resume.run(), [&] { return Restore(folder_, parts, seat, engine_.budget); });
  }
  engine_.steps.BeginRun(resume.run());
  return absl::OkStatus();
}

absl::Status CheckpointManager::SaveBeforeLeaving(const Round& resume, ServerIndex seat) {
  if (resume.run() == 0 || engine_.steps.run_state().run != resume.run()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  const bool completes =
      std::all_of(resume.absent().begin(), resume.absent().end(), [&](int index) {
        return catalog.Has(saver_.NameOfStep({index, seat.count}));
      });
  // If that fails, the checkpoint before is still there.
  if (completes) saver_.SaveChanges(seat).IgnoreError();
  return absl::OkStatus();
}

bool CheckpointManager::Holds(const PartNames& parts) const {
  if (engine_.steps.run_state().run != 0) return false;
  MutexLock lock(mutex_);
  return !empty_ && origin_ == parts;
}

}  // namespace sluice::checkpoint
