#include "server/checkpoint/restorer.h"

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::checkpoint {
namespace {

constexpr char kRestoreTopic[] = "\nrestore";

absl::Status StillRestoring(const Call& late) {
  return DeadlineExceeded("the server is still restoring a checkpoint after ",
                          FormatSeconds(late.timeout));
}

}  // namespace

absl::Status Restorer::Open(Install install) {
  install_ = std::move(install);
  ServerIndex server = engine_.index.get();
  const bool follows = FollowsCheckpoints(engine_.options);
  if (!follows) {
    MutexLock lock(mutex_);
    if (!server.known()) {
      if (engine_.options.trainers == 0) lock_.ClaimPrecedence();
    } else if (const absl::Status status = TakeLockEarly(server); locked_out_) {
      LogWarning(Cat(status.message(), "; this server takes no write until it has the lock"));
    }
  }
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  // A checkpoint may come at any time to a server that follows them, so its share always matters.
  writers_ = std::max(catalog.NewestServerCount(), follows ? 1 : 0);
  if (!server.known() && writers_ <= 1) server = {0, 1};
  if (engine_.cluster != 0) {
    // Its backups begin from what it holds now, so it cannot wait for a first write.
    MutexLock lock(mutex_);
    RETURN_IF_ERROR(TakeLock(server));
    folder_.RemovePartial(server);
    claimed_ = true;
  }
  if (server.known()) return LoadNewest(server, 0);
  RETURN_IF_ERROR(CheckFormat(folder_, catalog));
  LogInfo(Cat(folder_.path(), " has a checkpoint of ", writers_,
              " servers; the first client will tell this one its share"));
  MutexLock lock(mutex_);
  empty_ = true;
  return absl::OkStatus();
}

void Restorer::TakeOver(Install install, FileNames origin) {
  install_ = std::move(install);
  MutexLock lock(mutex_);
  loaded_ = engine_.index.get();
  origin_ = std::move(origin);
  // The lock is taken before the first save, so that a folder in trouble stops only that.
  claimed_ = true;
}

bool Restorer::holds_share() const {
  MutexLock lock(mutex_);
  return !loading_ && !empty_;
}

void Restorer::Admit(const CallPtr& call, bool writes, absl::FunctionRef<void()> serve,
                     const WaitQueue::Resume& again) {
  const absl::StatusOr<bool> entered = Enter(call, writes, again);
  if (!entered.ok()) return call->Finish(entered.status());
  if (!*entered) return;
  const std::shared_ptr<void> admission(this, [this](void*) {
    MutexLock lock(mutex_);
    if (--serving_ == 0 && (loading_ || !closed_.ok())) idle_.NotifyAll();
  });
  call->admission = admission;
  serve();
}

absl::StatusOr<bool> Restorer::Enter(const CallPtr& call, bool writes,
                                     const WaitQueue::Resume& again) {
  MutexLock lock(mutex_);
  RETURN_IF_ERROR(closed_);
  ASSIGN_OR_RETURN(const ServerIndex server, IndexFor(call->caller, writes));
  const bool holds_share = !loading_ && !empty_ && (writers_ == 0 || server == loaded_);
  if (holds_share && writes && !claimed_) {
    ASSIGN_OR_RETURN(const bool locked, LockOrPark(call, server, again));
    if (!locked) return false;
    RETURN_IF_ERROR(Claim(server));
  }
  if (!holds_share || empty_) {
    RETURN_IF_ERROR(engine_.waiting.Park(kRestoreTopic, {call, again, StillRestoring}));
    if (!loading_) wanted_ = server;
    wake_();
    return false;
  }
  ++serving_;
  return true;
}

absl::Status Restorer::TakeLock(ServerIndex server) {
  absl::Status status = lock_.Take(server);
  locked_out_ = lock_.blocked();
  return status;
}

absl::Status Restorer::TakeLockEarly(ServerIndex server) {
  RETURN_IF_ERROR(TakeLock(server));
  // The trainers of such a server may only meet there, and save to the folder by themselves.
  if (engine_.options.trainers > 0 && !claimed_) lock_.Release();
  return absl::OkStatus();
}

absl::StatusOr<bool> Restorer::LockOrPark(const CallPtr& call, ServerIndex server,
                                          const WaitQueue::Resume& again) {
  const absl::Status status = TakeLock(server);
  if (status.ok()) return true;
  // The call itself may allow for a whole restore, but its client waits no longer for a server.
  const absl::Duration spare = call->timeout - std::min(call->timeout, call->caller.patience);
  const Deadline until = call->deadline - absl::ToChronoNanoseconds(spare);
  if (!locked_out_ || !absl::IsUnavailable(status) || Clock::now() >= until) return status;
  auto explain = [message = std::string(status.message())](const Call&) {
    return Unavailable(message);
  };
  RETURN_IF_ERROR(engine_.waiting.Park(kRestoreTopic, {call, again, explain, until}));
  return false;
}

void Restorer::RetryLock() {
  if (!locked_out_) return;
  {
    MutexLock lock(mutex_);
    if (!closed_.ok() || !TakeLockEarly(engine_.index.get()).ok()) return;
  }
  LogInfo(Cat("the other process has given up its lock of ", folder_.path()));
  engine_.waiting.Wake(kRestoreTopic);
}

absl::Status Restorer::Claim(ServerIndex server) {
  folder_.RemovePartial(server);
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  ASSIGN_OR_RETURN(const FileNames newest, catalog.Newest(server));
  claimed_ = true;
  loaded_ = server;
  // The server that had this index before may have saved since this one restored.
  empty_ = newest != origin_;
  wake_();
  return absl::OkStatus();
}

absl::StatusOr<ServerIndex> Restorer::IndexFor(const Caller& caller, bool writes) {
  ServerIndex server = {caller.server_index, caller.server_count};
  // A reader may be a tool that looks at one server of several.
  if (!server.known() || (server.count == 1 && !writes && loaded_.known())) server = loaded_;
  if (server.known() && (writes || (server.count > 1 && writers_ != 0))) {
    engine_.index.Settle(server);
  }
  if (const ServerIndex settled = engine_.index.get(); settled.known()) return settled;
  if (server.known()) return server;
  return FailedPrecondition("the checkpoint is from ", writers_, " servers; give this one ",
                            "--server-index and --server-count, so that it knows its share");
}

bool Restorer::Close(const absl::Status& why) {
  MutexLock lock(mutex_);
  if (!closed_.ok()) return false;
  closed_ = why;
  while (serving_ > 0) idle_.Wait(mutex_);
  return true;
}

void Restorer::ReleaseClaim() {
  MutexLock lock(mutex_);
  claimed_ = false;
  lock_.Release();
}

absl::Status Restorer::ConfirmClaim() {
  MutexLock lock(mutex_);
  if (lock_.IsCurrent()) return absl::OkStatus();
  RETURN_IF_ERROR(folder_.RenewId());
  lock_.Release();
  return lock_.Take(loaded_);
}

ServerIndex Restorer::loaded_index() const {
  MutexLock lock(mutex_);
  return empty_ ? ServerIndex() : loaded_;
}

ServerIndex Restorer::claimed_index() const {
  MutexLock lock(mutex_);
  return claimed_ && !empty_ ? loaded_ : ServerIndex();
}

FileNames Restorer::origin() const {
  MutexLock lock(mutex_);
  return origin_;
}

bool Restorer::Holds(const FileNames& files) const {
  if (engine_.job.run() != 0) return false;
  MutexLock lock(mutex_);
  return !empty_ && origin_ == files;
}

void Restorer::Adopt(const FileNames& files) {
  MutexLock lock(mutex_);
  origin_ = files;
}

void Restorer::LeaveDamagedCheckpoint() {
  const FileNames files = origin();
  if (files.size() < 2 || claimed_index().known() ||
      std::none_of(files.begin(), files.end(),
                   [&](const FileName& file) { return folder_.IsSetAside(file); })) {
    return;
  }
  MutexLock lock(mutex_);
  if (claimed_ || !closed_.ok()) return;
  empty_ = true;
  wanted_ = loaded_;
}

void Restorer::RestoreForWaitingCalls() {
  ServerIndex wanted;
  {
    MutexLock lock(mutex_);
    wanted = std::exchange(wanted_, {});
  }
  if (!wanted.known()) return;
  const absl::Status status = LoadNewest(wanted, 0);
  if (!status.ok()) LogWarning(Cat("cannot restore: ", status.message()));
}

absl::Status Restorer::LoadNewest(ServerIndex server, uint64_t run) {
  RETURN_IF_ERROR(Load(server, run, [&] {
    if (!FollowsCheckpoints(engine_.options)) return ReadNewest(folder_, server, engine_.budget);
    return ReadNewest(folder_, server, engine_.budget, OnDamage::kLeaveTogether, LoadWeightsOnly);
  }));
  // A synchronous job's other servers may still complete a save, until its trainers begin a run.
  if (engine_.synchronous()) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  WarnOfIncomplete(folder_, catalog);
  return absl::OkStatus();
}

absl::Status Restorer::Load(ServerIndex server, uint64_t run,
                            absl::FunctionRef<absl::StatusOr<Restored>()> read) {
  {
    MutexLock lock(mutex_);
    loading_ = true;
    wanted_ = {};
    while (serving_ > 0) idle_.Wait(mutex_);
  }
  engine_.job.LeaveRun();
  engine_.edits.ReleaseAll();
  // The old state goes first, because the memory limit may not fit both.
  CommitEverything([&] {
    sluice::v1::JournalEntry entry;
    entry.set_restored(true);
    engine_.commit_point.journal().Write(std::move(entry));
    engine_.store.Clear();
  });
  const absl::StatusOr<Restored> restored = read();
  absl::Status status = restored.ok() ? Replace(*restored, server, run) : restored.status();
  {
    MutexLock lock(mutex_);
    loading_ = false;
    empty_ = !status.ok();
    loaded_ = server;
    origin_ = status.ok() ? restored->files : FileNames();
    lacks_checkpoint_ = FollowsCheckpoints(engine_.options) && origin_.empty();
  }
  // If a run could not begin, another checkpoint may still do for the calls that wait.
  status.ok() || run != 0 ? engine_.waiting.Wake(kRestoreTopic)
                          : engine_.waiting.Fail(kRestoreTopic, status);
  if (status.ok()) engine_.store.WakeAllWaiters();
  return status;
}

absl::Status Restorer::Replace(const Restored& restored, ServerIndex server, uint64_t run) {
  const bool follows = FollowsCheckpoints(engine_.options);
  // A read of several servers waits until they have one step, which those of other files never do.
  const bool has_step = !follows || (!restored.files.empty() && restored.files[0].synchronous);
  CommitEverything([&] { engine_.job.Restore(has_step ? restored.image.job : JobImage()); });
  // The config comes before the checkpoint's variables, so that those replace its first values.
  RETURN_IF_ERROR(install_(/*with_imports=*/restored.files.empty() && !follows));
  if (!follows) RETURN_IF_ERROR(TakeSettingsOfConfig(restored.image));
  RETURN_IF_ERROR(engine_.commit_point.Commit(CommitPoint::Extent::kEverything, [&] {
    return engine_.store.PrepareImport(restored.image);
  }));
  engine_.job.BeginRun(run);
  saver_.Begin(restored, server);
  if (!restored.files.empty()) {
    LogInfo(Cat("restored step ", restored.image.job.step, " from ",
                folder_.PathOf(restored.files[server.index % restored.files.size()])));
  }
  return absl::OkStatus();
}

absl::Status Restorer::TakeSettingsOfConfig(const ServerImage& image) {
  for (const ParameterPtr& restored : image.parameters) {
    const auto configured = engine_.store.variables().FindParameter(restored->name());
    if (!configured.ok()) continue;
    const sluice::v1::Declare declaration = (*configured)->declaration();
    if (const absl::Status status = restored->CheckShape(declaration); !status.ok()) {
      LogWarning(
          Cat("the config does not apply to ", Quote(restored->name()), ": ", status.message()));
      continue;
    }
    RETURN_IF_ERROR(Annotate(
        engine_.commit_point.Commit(CommitPoint::Extent::kStep,
                                    [&] { return restored->PrepareRedeclare(declaration); }),
        Quote(restored->name())));
  }
  return absl::OkStatus();
}

void Restorer::CommitEverything(absl::FunctionRef<void()> change) {
  engine_.commit_point.Commit(CommitPoint::Extent::kEverything, [&] { return Change(change); })
      .IgnoreError();
}

}  // namespace sluice::checkpoint
