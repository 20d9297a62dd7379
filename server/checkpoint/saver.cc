#include "server/checkpoint/saver.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "core/text.h"
#include "server/checkpoint/loader.h"

namespace sluice::checkpoint {
namespace {

using Phase = sluice::v1::Checkpoint;

constexpr char kSaveTopic[] = "\nsave";
// A client that dies between its two rounds stops the job for this long.
constexpr absl::Duration kLongestHold = absl::Seconds(10);

absl::Status SlowDisk(const Call& late) {
  return DeadlineExceeded("the checkpoint is not on disk after ", FormatSeconds(late.timeout));
}

}  // namespace

bool Saver::synchronous() const {
  return engine_.options.trainers > 0 && engine_.options.mode == Mode::kSync;
}

uint64_t Saver::Progress() const {
  return engine_.options.trainers > 0 ? engine_.job.progress() : engine_.store.changes();
}

bool Saver::IsDue() const { return next_wanted_ != kNever && Progress() >= next_wanted_; }

void Saver::Serve(const CallPtr& call, const CheckpointCommand& command) {
  if (command.phase == Phase::AWAIT) return AwaitDisk(call, command.save, true);
  if (engine_.job.trainers_hold_state() && call->caller.rank < 0) {
    return call->Finish(
        FailedPrecondition("the trainers hold state of their own, so only they can take a ",
                           "checkpoint of this job"));
  }
  AfterEdits(call, engine_.edit_gate.AdmitCheckpoint(),
             [this, &command](const CallPtr& ready, const EditGate::Pass& pass) {
               HoldOrRequest(ready, command, pass);
             });
}

void Saver::AfterEdits(const CallPtr& call, const EditGate::Pass& pass, const WithPass& serve) {
  auto again = [=, this](const CallPtr& woken) { AfterEdits(woken, pass, serve); };
  if (engine_.edit_gate.AwaitEdits(call, again)) serve(call, pass);
}

void Saver::HoldOrRequest(const CallPtr& call, const CheckpointCommand& command,
                          const EditGate::Pass& pass) {
  const auto request = std::make_shared<SaveRequest>(SaveRequest{
      synchronous() ? command.step : 0, true, call->deadline, command.save, command.full, pass});
  uint64_t reached = 0;
  {
    MutexLock lock(mutex_);
    const StepHold here = engine_.steps.HoldAtCurrentStep();
    if (synchronous()) reached = here->last_applied;
    client_holds_.erase(call->caller.client);
    if (command.phase == Phase::HOLD) {
      client_holds_[call->caller.client] = {here, pass, After(kLongestHold)};
      if (IsLastNamed(reached)) call->reply.response.set_save(last_named_->again + 1);
    } else if (reached <= request->step) {
      AddRequest(request);
    }
  }
  if (command.phase == Phase::HOLD) {
    call->reply.response.set_step(reached);
    return call->Finish();
  }
  if (reached > request->step) {
    // A new primary does not have the hold.
    call->reply.response.set_busy(engine_.cluster != 0);
    return call->Finish(Unavailable("the job went on past step ", request->step, "; ask again"));
  }
  AwaitSnapshot(call, request);
}

void Saver::SaveThenFinish(const CallPtr& call) {
  AfterEdits(call, engine_.edit_gate.AdmitCheckpoint(),
             [this](const CallPtr& ready, const EditGate::Pass& pass) {
               const auto request = std::make_shared<SaveRequest>(
                   SaveRequest{.step = Progress(), .deadline = ready->deadline, .pass = pass});
               {
                 MutexLock lock(mutex_);
                 AddRequest(request);
               }
               AwaitSnapshot(ready, request);
             });
}

void Saver::AddRequest(const std::shared_ptr<SaveRequest>& request) {
  request->hold = engine_.steps.Hold({.last_applied = request->step});
  requests_.push_back(request);
  UpdateNextWanted();
  wake_();
}

void Saver::AwaitSnapshot(const CallPtr& call, const std::shared_ptr<SaveRequest>& request) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    if (!request->save) {
      auto again = [this, request](const CallPtr& woken) { AwaitSnapshot(woken, request); };
      auto explain = [step = request->step, this](const Call& late) {
        if (!synchronous() || engine_.steps.applied() >= step) return SlowDisk(late);
        return DeadlineExceeded("step ", step, " did not end in ", FormatSeconds(late.timeout),
                                ", so it cannot be saved; `sluice status` shows who is missing");
      };
      status = engine_.waiting.Park(kSaveTopic, {call, again, explain});
      if (status.ok()) return;
    }
  }
  if (!status.ok()) return call->Finish(status);
  if (!request->forced) return AwaitDisk(call, *request->save, false);
  call->reply.response.set_save(*request->save);
  call->Finish();
}

void Saver::AwaitDisk(const CallPtr& call, uint64_t save, bool reports_error) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    if (save != kNever && first_ != 0 && (save < first_ || save > begun_)) {
      call->reply.response.set_busy(true);
      status = Unavailable("another server has taken over during the checkpoint");
    } else if (save > begun_) {
      status = Aborted("the server restarted, or returned to a checkpoint, during this one");
    } else if (save > ended_) {
      auto again = [=, this](const CallPtr& woken) { AwaitDisk(woken, save, reports_error); };
      status = engine_.waiting.Park(kSaveTopic, {call, again, SlowDisk});
      if (status.ok()) return;
    } else if (save > last_good_ && reports_error) {
      status = error_;
    }
  }
  call->Finish(status);
}

void Saver::ScheduleAfter(uint64_t progress) {
  const uint64_t every = engine_.options.checkpoint_every;
  const bool never = every == 0 || progress / every >= kNever / every - 1;
  scheduled_ = never ? kNever : (progress / every + 1) * every;
  scheduled_hold_ = engine_.steps.Hold({.last_applied = scheduled_});
}

void Saver::UpdateNextWanted() {
  uint64_t next = scheduled_;
  for (const auto& request : requests_) next = std::min(next, request->step);
  next_wanted_ = next;
}

void Saver::AnswerRequests(uint64_t progress, uint64_t save) {
  {
    MutexLock lock(mutex_);
    const Clock::time_point now = Clock::now();
    if (progress >= scheduled_) ScheduleAfter(progress);
    std::erase_if(client_holds_, [&](const auto& entry) { return entry.second.until < now; });
    std::erase_if(requests_, [&](const std::shared_ptr<SaveRequest>& request) {
      if (request->ready) request->save = save;
      if (!request->ready && request->deadline >= now) return false;
      request->hold = nullptr;
      request->pass = nullptr;
      return true;
    });
    UpdateNextWanted();
  }
  engine_.waiting.Wake(kSaveTopic);
}

std::optional<uint64_t> Saver::ChooseRequests(uint64_t progress) {
  // Every server must write the same names, so each gets a save of its own, the lowest first.
  std::optional<uint64_t> again;
  for (const std::shared_ptr<SaveRequest>& request : requests_) {
    if (!request->forced || request->step > progress) continue;
    again = std::min(again.value_or(kNever), progress >= scheduled_ ? 0 : request->again);
  }
  for (const std::shared_ptr<SaveRequest>& request : requests_) {
    request->ready = request->step <= progress && (!request->forced || request->again == again);
    if (request->step <= progress && !request->ready) wake_();
    if (request->ready && request->full) chain_.Break();
  }
  return again;
}

// A client asks for a name that no server had used when it held them, so that file is new enough.
bool Saver::IsSavedAlready(uint64_t again, ServerIndex server) const {
  if (!synchronous()) return false;
  const absl::StatusOr<Catalog> catalog = folder_.Scan();
  MutexLock lock(mutex_);
  return catalog.ok() && catalog->Has({RunOfFiles(), true, engine_.steps.applied(), again, server});
}

void Saver::Poll(ServerIndex server) {
  const uint64_t progress = Progress();
  std::optional<uint64_t> asked;
  // Until every server has a file, no other number of servers can restore the checkpoint.
  bool wanted = server.count > 1 && std::exchange(lacks_file_, false);
  if (engine_.options.serve && engine_.job.has_ended()) wanted |= !std::exchange(saved_end_, true);
  uint64_t last_save = 0;
  {
    MutexLock lock(mutex_);
    asked = ChooseRequests(progress);
    wanted |=
        progress >= scheduled_ || std::any_of(requests_.begin(), requests_.end(),
                                              [](const auto& request) { return request->ready; });
    last_save = asked ? last_good_ : ended_;
  }
  if (server.known() && (asked ? !IsSavedAlready(*asked, server) : wanted && HasChangesToSave())) {
    return Save(server, asked).IgnoreError();
  }
  if (server.known() && wanted) NoteEndOfJob();
  AnswerRequests(progress, last_save);
}

uint64_t Saver::Changes() const {
  const uint64_t finishes = synchronous() ? engine_.steps.finishes() : 0;
  return engine_.commit_point.sequence() - finishes;
}

bool Saver::HasChangesToSave() const {
  const bool lost = newest_file_ && !folder_.ModifiedAt(*newest_file_);
  return (lost || saved_ != Changes()) && !engine_.job.trainers_hold_state();
}

void Saver::NoteEndOfJob() {
  if (!synchronous() || !newest_file_ || saved_ != Changes() || engine_.job.trainers_hold_state() ||
      !engine_.job.has_ended() || folder_.ReadNote(Folder::Note::kEnded, *newest_file_)) {
    return;
  }
  const absl::Status status =
      folder_.WriteNote(Folder::Note::kEnded, *newest_file_, newest_file_->run);
  if (!status.ok()) LogWarning(std::string(status.message()));
}

absl::Status Saver::SaveFinal(ServerIndex server) {
  if (HasChangesToSave()) RETURN_IF_ERROR(Save(server, std::nullopt));
  NoteEndOfJob();
  if (!synchronous() || server.count == 1 || !newest_file_ || engine_.job.trainers_hold_state()) {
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

uint64_t Saver::RunOfFiles() const {
  const uint64_t run = engine_.job.run();
  return run != 0 ? run : idle_run_;
}

bool Saver::IsLastNamed(uint64_t step) const {
  return last_named_ && last_named_->run == RunOfFiles() && last_named_->number == step;
}

FileName Saver::FreeNameOfStep(const Catalog& catalog, uint64_t step, ServerIndex server) const {
  FileName name = {RunOfFiles(), true, step, IsLastNamed(step) ? last_named_->again : 0, server};
  while (catalog.Has(name)) ++name.again;
  return name;
}

FileName Saver::NameOfNextSave(const Catalog& catalog, ServerIndex server) const {
  MutexLock lock(mutex_);
  return FreeNameOfStep(catalog, engine_.steps.applied(), server);
}

absl::StatusOr<FileName> Saver::ChooseName(uint64_t step, ServerIndex server,
                                           std::optional<uint64_t> again) {
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  if (catalog.empty() && server.count > 1) RETURN_IF_ERROR(folder_.MarkIncomplete());
  if (!synchronous()) return catalog.NextSave(server);
  MutexLock lock(mutex_);
  FileName name = FreeNameOfStep(catalog, step, server);
  name.again = again.value_or(name.again);
  if (!IsLastNamed(step) || name.again > last_named_->again) last_named_ = name;
  return name;
}

void Saver::Begin(const Restored& restored, ServerIndex server) {
  const bool fresh = restored.files.empty();
  const bool same_kind = !fresh && restored.files[0].server.count == server.count &&
                         restored.files[0].synchronous == synchronous();
  saved_ = same_kind ? std::optional(Changes()) : std::nullopt;
  lacks_file_ = !synchronous() && !same_kind;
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
  const absl::StatusOr<Catalog> catalog = folder_.Scan();
  MutexLock lock(mutex_);
  job_ = job;
  restored_job_ = restored.image.job;
  ScheduleAfter(Progress());
  idle_run_ = fresh ? 1 : restored.files[0].run + (same_kind ? 0 : 1);
  // A save of this step that was cut short must not mix with the next one.
  last_named_ = catalog.ok()
                    ? catalog->NewestOfStep({idle_run_, true, restored.image.job.step, 0, server})
                    : std::nullopt;
  client_holds_.clear();
  // No save has this number, so those who wait learn that the job has returned to a checkpoint.
  for (const std::shared_ptr<SaveRequest>& request : std::exchange(requests_, {})) {
    request->save = kNever;
    request->hold = nullptr;
    request->pass = nullptr;
  }
  UpdateNextWanted();
  newest_ = fresh ? std::nullopt : std::optional(restored.written);
  report_.set_step(restored.image.job.step);
  report_.set_bytes(restored.bytes);
}

void Saver::ExportLive(sluice::v1::CopyState::Checkpoints& state, JobImage& restored_job) const {
  MutexLock lock(mutex_);
  state.set_job(job_);
  state.set_idle_run(idle_run_);
  restored_job = restored_job_;
}

void Saver::TakeOver(const sluice::v1::CopyState::Checkpoints& state, JobImage restored_job) {
  // Its first save tells it which uploads it would come back with.
  lacks_file_ = !synchronous();
  chain_.Begin(state.job());
  const absl::StatusOr<Catalog> catalog = folder_.Scan();
  MutexLock lock(mutex_);
  job_ = state.job();
  idle_run_ = state.idle_run();
  restored_job_ = std::move(restored_job);
  // No save of an earlier primary has a number that this one will use.
  first_ = begun_ = ended_ = RandomId() >> 2;
  ScheduleAfter(Progress());
  if (!catalog.ok()) return;
  last_named_ = catalog->NewestOfStep({RunOfFiles(), true, Progress(), 0, engine_.index.get()});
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
  uint64_t save = 0;
  {
    MutexLock lock(mutex_);
    save = ++begun_;
  }
  StepHold everyone_waits = engine_.steps.Hold({.last_applied = 0, .trainers_wait_at = 0});
  Moment moment;
  Snapshot snapshot = TakeSnapshot(moment);
  const absl::StatusOr<FileName> name =
      claim.ok() ? ChooseName(snapshot.step(), server, again) : claim;
  const bool trains_beside = ReserveToTrainBeside(snapshot);
  // What writers replace meanwhile is freed only after the save, so they wait for that.
  std::shared_ptr<void> coming_back = engine_.budget.CountAsYielding(snapshot.StoredBytes());
  AnswerRequests(moment.progress, save);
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
    ended_ = save;
    error_ = status;
    if (status.ok()) {
      last_good_ = save;
      newest_ = absl::Now();
      report_.set_write_ms(absl::ToInt64Milliseconds(Since(start)));
      report_.set_written(report_.written() + 1);
    } else {
      report_.set_failed(report_.failed() + 1);
    }
  }
  engine_.waiting.Wake(kSaveTopic);
  return status;
}

Snapshot Saver::TakeSnapshot(Moment& moment) {
  const ScopedSpan span(engine_.telemetry.trace().IfLeased(), "snapshot", "checkpoints");
  const Backlog::Entry long_task(engine_.backlog, {Work::kUnbounded, true});
  const CommitPoint::Locks no_change = engine_.commit_point.Lock(CommitPoint::Extent::kEverything);
  moment = {Changes(), Progress()};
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
  status.set_error(std::string(error_.message()));
  if (newest_) {
    status.set_age_ms(std::max<int64_t>(0, absl::ToInt64Milliseconds(absl::Now() - *newest_)));
  }
}

}  // namespace sluice::checkpoint
