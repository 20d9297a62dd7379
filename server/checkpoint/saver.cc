#include "server/checkpoint/saver.h"

#include <algorithm>
#include <mutex>

#include "absl/time/clock.h"
#include "core/log.h"
#include "core/status.h"
#include "core/text.h"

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

Saver::Saver(const EngineParts& engine, const Folder& folder, std::function<void()> poke)
    : engine_(engine), folder_(folder), poke_(std::move(poke)), due_(NextDue(0)) {}

bool Saver::in_step() const {
  return engine_.options.trainers > 0 && engine_.options.mode == Mode::kSync;
}

uint64_t Saver::Progress() const {
  return engine_.options.trainers > 0 ? engine_.steps.progress() : engine_.store.commits();
}

uint64_t Saver::NextDue(uint64_t progress) const {
  const uint64_t every = engine_.options.checkpoint_every;
  if (every == 0 || progress / every >= UINT64_MAX / every - 1) return UINT64_MAX;
  return (progress / every + 1) * every;
}

bool Saver::IsDue() const { return !in_step() && due_ != UINT64_MAX && Progress() >= due_; }

void Saver::Serve(const CallPtr& call) {
  const sluice::v1::Checkpoint& request = call->request.checkpoint();
  if (request.phase() == Phase::AWAIT) return AwaitDisk(call, request.save());
  if (absl::Status refusal = CheckRequest(*call); !refusal.ok()) return call->Finish(refusal);
  const auto wish = std::make_shared<SaveRequest>(
      SaveRequest{in_step() ? request.step() : 0, true, call->deadline, request.save()});
  uint64_t reached = 0;
  {
    MutexLock lock(mutex_);
    holds_.erase(call->caller.client);
    if (in_step()) reached = engine_.steps.LowerCeiling();
    if (request.phase() == Phase::HOLD) {
      holds_[call->caller.client] = {reached, After(kLongestHold)};
      if (IsLastNamed(reached)) call->reply.response.set_save(last_named_->again + 1);
    } else if (reached <= wish->step) {
      wishes_.push_back(wish);
    }
    SetCeiling();
  }
  engine_.steps.Advance();
  if (request.phase() == Phase::HOLD) {
    call->reply.response.set_step(reached);
    return call->Finish();
  }
  if (reached > wish->step) {
    return call->Finish(Unavailable("the job went on past step ", wish->step, "; ask again"));
  }
  poke_();
  AwaitSnapshot(call, wish);
}

absl::Status Saver::CheckRequest(const Call& call) const {
  if (!engine_.steps.run_state().trainers_hold_state || call.caller.rank >= 0) return {};
  return FailedPrecondition("the trainers hold state of their own, so only they can take a ",
                            "checkpoint of this job");
}

void Saver::SaveThenFinish(const CallPtr& call) {
  const auto wish = std::make_shared<SaveRequest>(SaveRequest{Progress(), false, call->deadline});
  {
    MutexLock lock(mutex_);
    wishes_.push_back(wish);
  }
  poke_();
  AwaitSnapshot(call, wish);
}

void Saver::AwaitSnapshot(const CallPtr& call, const std::shared_ptr<SaveRequest>& wish) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    if (!wish->save) {
      auto again = [this, wish](const CallPtr& woken) { AwaitSnapshot(woken, wish); };
      auto explain = [step = wish->step, this](const Call& late) {
        if (!in_step() || engine_.steps.applied() >= step) return SlowDisk(late);
        return DeadlineExceeded("step ", step, " did not end in ", FormatSeconds(late.timeout),
                                ", so it cannot be saved; `sluice status` shows who is missing");
      };
      status = engine_.room.Park(kSaveTopic, {call, again, explain});
      if (status.ok()) return;
    }
  }
  if (!status.ok()) return call->Finish(status);
  if (!wish->insists) return AwaitDisk(call, *wish->save);
  call->reply.response.set_save(*wish->save);
  call->Finish();
}

void Saver::AwaitDisk(const CallPtr& call, uint64_t save) {
  absl::Status status;
  {
    MutexLock lock(mutex_);
    if (save > begun_) {
      status = Aborted("the server restarted, or returned to a checkpoint, during this one");
    } else if (save > ended_) {
      auto again = [this, save](const CallPtr& woken) { AwaitDisk(woken, save); };
      status = engine_.room.Park(kSaveTopic, {call, again, SlowDisk});
      if (status.ok()) return;
    } else if (save > last_good_ && call->request.has_checkpoint()) {
      status = error_;
    }
  }
  call->Finish(status);
}

void Saver::SetCeiling() {
  if (!in_step()) return;
  const Clock::time_point now = Clock::now();
  std::erase_if(holds_, [&](const auto& entry) { return entry.second.until < now; });
  uint64_t ceiling = due_;
  for (const auto& [client, hold] : holds_) ceiling = std::min(ceiling, hold.step);
  for (const std::shared_ptr<SaveRequest>& wish : wishes_) ceiling = std::min(ceiling, wish->step);
  engine_.steps.SetCeiling(ceiling);
}

void Saver::Grant(uint64_t step, uint64_t save) {
  if (step >= due_) due_ = NextDue(step);
  {
    MutexLock lock(mutex_);
    std::erase_if(wishes_, [&](const std::shared_ptr<SaveRequest>& wish) {
      if (wish->ready) wish->save = save;
      return wish->ready || wish->deadline < Clock::now();
    });
    SetCeiling();
  }
  engine_.steps.Advance();
  engine_.room.Wake(kSaveTopic);
}

void Saver::Poll(ServerIndex seat) {
  const uint64_t progress = Progress();
  bool insists = false;
  // Until every server has a part, no other number of servers can restore the checkpoint.
  bool wanted = progress >= due_ || (seat.count > 1 && std::exchange(lacks_part_, false));
  uint64_t last_save = 0;
  {
    MutexLock lock(mutex_);
    for (const std::shared_ptr<SaveRequest>& wish : wishes_) {
      wish->ready = wish->step <= progress;
      wanted |= wish->ready;
      insists |= wish->ready && wish->insists;
    }
    last_save = ended_;
  }
  if (seat.known() && (insists || (wanted && HasChangesToSave()))) return Save(seat).IgnoreError();
  Grant(progress, last_save);
}

bool Saver::HasChangesToSave() const {
  return saved_ != StampNow() && !engine_.steps.run_state().trainers_hold_state;
}

absl::Status Saver::SaveChanges(ServerIndex seat) {
  return HasChangesToSave() ? Save(seat) : absl::OkStatus();
}

uint64_t Saver::RunOfFiles() const {
  const uint64_t run = engine_.steps.run_state().run;
  return run != 0 ? run : idle_run_;
}

bool Saver::IsLastNamed(uint64_t step) const {
  return last_named_ && last_named_->run == RunOfFiles() && last_named_->number == step;
}

PartName Saver::NameOfStep(ServerIndex seat) const {
  MutexLock lock(mutex_);
  const uint64_t step = engine_.steps.applied();
  return {RunOfFiles(), true, step, IsLastNamed(step) ? last_named_->again : 0, seat};
}

absl::StatusOr<PartName> Saver::ChooseName(uint64_t step, ServerIndex seat) {
  if (!in_step()) {
    ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
    return catalog.NextSave(seat);
  }
  MutexLock lock(mutex_);
  PartName name = {RunOfFiles(), true, step, IsLastNamed(step) ? last_named_->again : 0, seat};
  for (const std::shared_ptr<SaveRequest>& wish : wishes_) {
    if (wish->ready) name.again = std::max(name.again, wish->again);
  }
  return *(last_named_ = name);
}

void Saver::Begin(const Restored& restored, ServerIndex seat) {
  const bool fresh = restored.parts.empty();
  const bool same_kind = !fresh && restored.parts[0].seat.count == seat.count &&
                         restored.parts[0].in_step == in_step();
  restored_job_ = restored.image.job;
  saved_ = same_kind ? std::optional(StampNow()) : std::nullopt;
  lacks_part_ = !in_step() && !same_kind;
  due_ = NextDue(Progress());
  MutexLock lock(mutex_);
  idle_run_ = fresh ? 1 : restored.parts[0].run + (same_kind ? 0 : 1);
  last_named_ = same_kind && in_step() ? std::optional(restored.parts[0]) : std::nullopt;
  holds_.clear();
  for (const std::shared_ptr<SaveRequest>& wish : std::exchange(wishes_, {}))
    wish->save = UINT64_MAX;
  SetCeiling();
  newest_ = fresh ? std::nullopt : std::optional(restored.written);
  report_.set_step(restored.image.job.step);
  report_.set_bytes(restored.bytes);
}

absl::Status Saver::Save(ServerIndex seat) {
  const Clock::time_point start = Clock::now();
  uint64_t save = 0;
  {
    MutexLock lock(mutex_);
    save = ++begun_;
  }
  engine_.steps.Pause(true);
  const Stamp stamp = StampNow();
  absl::StatusOr<Snapshot> snapshot = TakeSnapshot();
  const absl::StatusOr<PartName> name =
      snapshot.ok() ? ChooseName(snapshot->step(), seat) : snapshot.status();
  const uint64_t room =
      engine_.budget.limit() - std::min(engine_.budget.limit(), engine_.budget.used());
  const bool beside =
      !snapshot.ok() || snapshot->BytesToTrainBeside(engine_.options.trainers) <= room;
  if (!beside) LogWarning("memory is too short to train beside a checkpoint, so training waits");
  Grant(stamp.second, save);
  if (beside) engine_.steps.Pause(false);
  absl::Status status = Annotate(name.ok() ? Write(*std::move(snapshot), *name) : name.status(),
                                 "the checkpoint failed");
  if (!beside) engine_.steps.Pause(false);
  folder_.Prune(engine_.options.checkpoint_keep);
  if (status.ok()) saved_ = stamp;
  if (!status.ok()) LogWarning(std::string(status.message()));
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
  engine_.room.Wake(kSaveTopic);
  return status;
}

absl::StatusOr<Snapshot> Saver::TakeSnapshot() {
  const ScopedSpan span(engine_.telemetry.trace().IfLeased(), "snapshot", "checkpoints");
  const std::unique_lock between_steps(engine_.weights);
  ServerImage image;
  ASSIGN_OR_RETURN(image.job,
                   engine_.options.trainers > 0 ? engine_.steps.Export() : restored_job_);
  // An upload is freed only after its placement is replaced, which cannot happen meanwhile.
  engine_.store.Export(image, [&] { image.uploads = engine_.uploads.Export(); });
  return Snapshot(std::move(image));
}

absl::Status Saver::Write(Snapshot snapshot, const PartName& name) {
  const ScopedSpan span(engine_.telemetry.trace().IfLeased(), "write checkpoint", "checkpoints");
  const uint64_t step = snapshot.step();
  uint64_t bytes = 0;
  RETURN_IF_ERROR(folder_.Commit(name, [&](const File& file) {
    ASSIGN_OR_RETURN(bytes, std::move(snapshot).Write(name.seat, file));
    return absl::OkStatus();
  }));
  LogInfo(Cat("saved ", folder_.PathOf(name), ", ", FormatBytes(bytes)));
  MutexLock lock(mutex_);
  report_.set_step(step);
  report_.set_bytes(bytes);
  return absl::OkStatus();
}

void Saver::Report(sluice::v1::ServerStatus::Checkpoints& status) const {
  MutexLock lock(mutex_);
  status = report_;
  status.set_error(std::string(error_.message()));
  if (newest_)
    status.set_age_ms(std::max<int64_t>(0, absl::ToInt64Milliseconds(absl::Now() - *newest_)));
}

}  // namespace sluice::checkpoint
