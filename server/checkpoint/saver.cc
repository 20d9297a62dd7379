#include "server/checkpoint/saver.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/loader.h"

namespace sluice::checkpoint {

void Saver::Poll(ServerIndex server) {
  const uint64_t progress = engine_.progress();
  // Until every server has a file, no other number of servers can restore the checkpoint.
  bool wanted = server.count > 1 && std::exchange(lacks_file_, false);
  if (engine_.options.serve && engine_.job.has_ended()) wanted |= !std::exchange(saved_end_, true);
  const SaveSchedule::Due due = schedule_.Choose(progress);
  wanted |= due.wanted;
  if (due.full) chain_.Break();
  // A client asks for a name that no server had used when it held them, so that file is new enough.
  if (server.known() &&
      (due.forced ? !names_.IsOnDisk(*due.forced, server) : wanted && HasChangesToSave())) {
    return Save(server, due.forced).IgnoreError();
  }
  if (server.known() && wanted) NoteEndOfJob();
  schedule_.LetGo(progress, due.last_save);
}

uint64_t Saver::Changes() const {
  const uint64_t finishes = engine_.synchronous() ? engine_.steps.finishes() : 0;
  return engine_.commit_point.sequence() - finishes;
}

bool Saver::HasChangesToSave() const {
  const bool lost = newest_file_ && !folder_.ModifiedAt(*newest_file_);
  return (lost || saved_ != Changes()) && !engine_.job.trainers_hold_state();
}

void Saver::NoteEndOfJob() {
  if (!engine_.synchronous() || !newest_file_ || saved_ != Changes() ||
      engine_.job.trainers_hold_state() || !engine_.job.has_ended() ||
      folder_.ReadNote(Folder::Note::kEnded, *newest_file_)) {
    return;
  }
  const absl::Status status =
      folder_.WriteNote(Folder::Note::kEnded, *newest_file_, newest_file_->run);
  if (!status.ok()) LogWarning(std::string(status.message()));
}

absl::Status Saver::SaveFinal(ServerIndex server) {
  if (HasChangesToSave()) RETURN_IF_ERROR(Save(server, std::nullopt));
  NoteEndOfJob();
  if (!engine_.synchronous() || server.count == 1 || !newest_file_ ||
      engine_.job.trainers_hold_state()) {
    return absl::OkStatus();
  }
  // Each server writes its note before it reads the others', so the last one to stop sees them all.
  RETURN_IF_ERROR(confirm_claim_());
  const FileName final_file = *newest_file_;
  FileName this_step = final_file;
  this_step.run = std::max(final_file.run, engine_.job.run());
  RETURN_IF_ERROR(folder_.WriteNote(Folder::Note::kFinal, final_file, this_step.run));
  folder_.CompleteWithFinalFiles(this_step);
  return absl::OkStatus();
}

void Saver::Begin(const Restored& restored, ServerIndex server) {
  const bool fresh = restored.files.empty();
  const bool same_kind = !fresh && restored.files[0].server.count == server.count &&
                         restored.files[0].synchronous == engine_.synchronous();
  saved_ = same_kind ? std::optional(Changes()) : std::nullopt;
  lacks_file_ = !engine_.synchronous() && !same_kind;
  newest_file_.reset();
  wrote_ = false;
  saved_end_ = false;
  const uint64_t job = restored.job != 0 ? restored.job : folder_.id();
  chain_.Begin(job);
  if (!fresh && restored.files[0].server.count == server.count) {
    const FileName& own = restored.files[server.index % restored.files.size()];
    if (same_kind) newest_file_ = own;
    engine_.store.uploads().BeginSave(restored.image);
    LinkUploads(own);
  }
  const uint64_t idle_run = fresh ? 1 : restored.files[0].run + (same_kind ? 0 : 1);
  names_.Begin(idle_run, restored.image.job.step, server);
  schedule_.Begin();
  MutexLock lock(mutex_);
  job_ = job;
  restored_job_ = restored.image.job;
  newest_ = fresh ? std::nullopt : std::optional(restored.written);
  report_.set_step(restored.image.job.step);
  report_.set_bytes(restored.bytes);
}

void Saver::ExportLive(sluice::v1::CopyState::Checkpoints& state, JobImage& restored_job) const {
  state.set_idle_run(names_.idle_run());
  MutexLock lock(mutex_);
  state.set_job(job_);
  restored_job = restored_job_;
}

void Saver::TakeOver(const sluice::v1::CopyState::Checkpoints& state, JobImage restored_job) {
  // Its first save tells it which uploads it would come back with.
  lacks_file_ = !engine_.synchronous();
  chain_.Begin(state.job());
  names_.TakeOver(state.idle_run());
  schedule_.TakeOver();
  MutexLock lock(mutex_);
  job_ = state.job();
  restored_job_ = std::move(restored_job);
}

bool Saver::ReserveToTrainBeside(const Snapshot& snapshot) const {
  const uint64_t copies = snapshot.ParameterBytes();
  // Gradients must still arrive, and tables grow.
  const uint64_t margin =
      snapshot.DenseValueBytes() * (engine_.options.trainers + 1) + engine_.budget.limit() / 8;
  return engine_.applier.spare().Grow(copies, margin).ok();
}

void Saver::LinkUploads(const FileName& file) {
  Uploads& uploads = engine_.store.uploads();
  if (file.server.count == 1 || uploads.empty()) return uploads.EndSave(SavedUploads());
  absl::StatusOr<SavedUploads> saved = IndexUploads(folder_.PathOf(file));
  if (!saved.ok())
    LogWarning(Cat("cannot read back ", folder_.PathOf(file), ": ", saved.status().message()));
  uploads.EndSave(saved.ok() ? *std::move(saved) : SavedUploads());
}

absl::Status Saver::Save(ServerIndex server, std::optional<uint64_t> again) {
  const absl::Status claim = confirm_claim_();
  if (claim.ok()) folder_.RemoveNote(Folder::Note::kFinal, server);
  const Clock::time_point start = Clock::now();
  const uint64_t save = schedule_.BeginSave();
  StepHold everyone_waits = engine_.steps.Hold({.last_applied = 0, .trainers_wait_at = 0});
  Moment moment;
  Snapshot snapshot = TakeSnapshot(moment);
  const absl::StatusOr<FileName> name =
      claim.ok() ? names_.Choose(snapshot.step(), server, again) : claim;
  const bool trains_beside = ReserveToTrainBeside(snapshot);
  // What writers replace meanwhile is freed only after the save, so they wait for that.
  std::shared_ptr<void> coming_back = engine_.budget.CountAsYielding(snapshot.StoredBytes());
  schedule_.LetGo(moment.progress, save);
  if (trains_beside) {
    everyone_waits = nullptr;
  } else {
    LogWarning("memory is too short to train beside a checkpoint, so training waits");
  }
  absl::Status status = Annotate(name.ok() ? Write(std::move(snapshot), *name) : name.status(),
                                 "the checkpoint failed");
  engine_.applier.spare().Release();
  everyone_waits = nullptr;
  if (status.ok()) {
    saved_ = moment.changes;
    newest_file_ = *name;
    wrote_ = true;
    LinkUploads(*name);
  } else {
    LogWarning(std::string(status.message()));
    chain_.Break();
    engine_.store.uploads().EndSave(std::nullopt);
  }
  coming_back = nullptr;
  if (claim.ok()) folder_.Prune(engine_.options.checkpoint_keep);
  {
    MutexLock lock(mutex_);
    report_.set_error(std::string(status.message()));
    if (status.ok()) {
      newest_ = absl::Now();
      report_.set_write_ms(absl::ToInt64Milliseconds(Since(start)));
      report_.set_written(report_.written() + 1);
    } else {
      report_.set_failed(report_.failed() + 1);
    }
  }
  schedule_.EndSave(save, status);
  return status;
}

Snapshot Saver::TakeSnapshot(Moment& moment) {
  const ScopedSpan span(engine_.telemetry.trace().IfLeased(), "snapshot", "checkpoints");
  const Backlog::Entry long_task(engine_.backlog, {Work::kUnbounded, true});
  const CommitPoint::Locks no_change = engine_.commit_point.Lock(CommitPoint::Extent::kEverything);
  moment = {Changes(), engine_.progress()};
  ServerImage image;
  if (engine_.options.trainers > 0) {
    image.job = engine_.job.Export();
  } else {
    MutexLock lock(mutex_);
    image.job = restored_job_;
  }
  engine_.store.Export(image);
  engine_.store.uploads().BeginSave(image);
  return Snapshot(std::move(image));
}

absl::Status Saver::Write(Snapshot snapshot, const FileName& name) {
  const ScopedSpan span(engine_.telemetry.trace().IfLeased(), "write checkpoint", "checkpoints");
  const uint64_t step = snapshot.step();
  ASSIGN_OR_RETURN(const uint64_t bytes, chain_.Write(std::move(snapshot), name));
  LogInfo(Cat("saved ", folder_.PathOf(name), ", ", FormatBytes(bytes),
              chain_.bases() > 0 ? Cat(", on top of ", chain_.bases(), " earlier files") : ""));
  MutexLock lock(mutex_);
  report_.set_step(step);
  report_.set_bytes(bytes);
  return absl::OkStatus();
}

void Saver::Report(sluice::v1::ServerStatus::Checkpoints& status) const {
  MutexLock lock(mutex_);
  status = report_;
  if (newest_) {
    status.set_age_ms(std::max<int64_t>(0, absl::ToInt64Milliseconds(absl::Now() - *newest_)));
  }
}

}  // namespace sluice::checkpoint
