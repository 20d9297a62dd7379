#include "server/checkpoint/manager.h"

#include <utility>

#include "core/log.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::checkpoint {
namespace {

constexpr char kRestoreTopic[] = "\nrestore";
// Holds and wishes expire without waking the worker.
constexpr absl::Duration kLookEvery = absl::Milliseconds(500);

absl::Status StillRestoring(const Call& late) {
  return DeadlineExceeded("the server is still restoring a checkpoint after ",
                          FormatSeconds(late.timeout));
}

}  // namespace

CheckpointManager::CheckpointManager(const EngineParts& engine)
    : engine_(engine),
      folder_(engine.options.checkpoint_dir),
      saver_(engine, folder_, [this] { Poke(); }) {
  engine_.steps.set_at_ceiling([this] { Poke(); });
}

CheckpointManager::~CheckpointManager() {
  {
    MutexLock lock(mutex_);
    closed_ = true;
    changed_.NotifyAll();
  }
  if (worker_.joinable()) worker_.join();
}

absl::Status CheckpointManager::Open(Install install) {
  install_ = std::move(install);
  ASSIGN_OR_RETURN(folder_id_, folder_.Prepare());
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  writers_ = catalog.NewestServerCount();
  ServerIndex seat = engine_.seat.get();
  if (!seat.known() && writers_ <= 1) seat = {0, 1};
  if (seat.known()) {
    RETURN_IF_ERROR(Load(seat, 0, [&] { return RestoreNewest(folder_, seat, engine_.budget); }));
  } else {
    RETURN_IF_ERROR(CheckFormat(folder_, catalog));
    LogInfo(Cat(folder_.path(), " has a checkpoint of ", writers_,
                " servers; the first client will tell this one its share"));
    MutexLock lock(mutex_);
    empty_ = true;
  }
  worker_ = std::thread([this] { Work(); });
  return absl::OkStatus();
}

void CheckpointManager::Admit(const CallPtr& call, bool writes, const Serve& serve) {
  const absl::StatusOr<bool> entered = Enter(call, writes, serve);
  if (!entered.ok()) return call->Finish(entered.status());
  if (!*entered) return;
  const bool changes = writes && !call->request.has_resume() && !call->request.has_checkpoint();
  // Counted at both ends, so that no snapshot in between passes for having it.
  if (changes) saver_.NoteChange();
  serve(call);
  if (changes) saver_.NoteChange();
  if (changes && saver_.IsDue()) Poke();
  MutexLock lock(mutex_);
  if (--serving_ == 0 && (loading_ || closed_)) changed_.NotifyAll();
}

absl::StatusOr<bool> CheckpointManager::Enter(const CallPtr& call, bool writes,
                                              const Serve& serve) {
  MutexLock lock(mutex_);
  RETURN_IF_ERROR(why_closed_);
  ASSIGN_OR_RETURN(const ServerIndex seat, SeatFor(call->caller, writes));
  const bool holds_share = !loading_ && !empty_ && (writers_ == 0 || seat == loaded_);
  if (holds_share && writes && !claim_) RETURN_IF_ERROR(Claim(seat));
  if (!holds_share || empty_) {
    auto again = [this, writes, serve](const CallPtr& woken) { Admit(woken, writes, serve); };
    RETURN_IF_ERROR(engine_.room.Park(kRestoreTopic, {call, again, StillRestoring}));
    if (!loading_) wanted_ = seat;
    changed_.NotifyAll();
    return false;
  }
  ++serving_;
  return true;
}

absl::Status CheckpointManager::Claim(ServerIndex seat) {
  ASSIGN_OR_RETURN(Folder::Claim claim, folder_.ClaimSeat(seat));
  ASSIGN_OR_RETURN(const Catalog catalog, folder_.Scan());
  ASSIGN_OR_RETURN(const PartNames newest, catalog.Newest(seat));
  claim_.emplace(std::move(claim));
  loaded_ = seat;
  // The seat's last holder may have saved since this server restored.
  empty_ = newest != origin_;
  poked_ = true;
  changed_.NotifyAll();
  return absl::OkStatus();
}

absl::StatusOr<ServerIndex> CheckpointManager::SeatFor(const Caller& caller, bool writes) {
  ServerIndex seat = {caller.server_index, caller.server_count};
  // A reader may be a tool that looks at one server of several.
  if (!seat.known() || (seat.count == 1 && !writes && loaded_.known())) seat = loaded_;
  if (seat.known() && (writes || (seat.count > 1 && writers_ != 0))) engine_.seat.Settle(seat);
  if (const ServerIndex settled = engine_.seat.get(); settled.known()) return settled;
  if (seat.known()) return seat;
  return FailedPrecondition("the checkpoint is from ", writers_, " servers; give this one ",
                            "--server-index and --server-count, so that it knows its share");
}

void CheckpointManager::Poke() {
  MutexLock lock(mutex_);
  poked_ = true;
  changed_.NotifyAll();
}

ServerIndex CheckpointManager::claimed_seat() const {
  MutexLock lock(mutex_);
  return claim_ && !empty_ ? loaded_ : ServerIndex();
}

void CheckpointManager::Work() {
  while (true) {
    ServerIndex wanted;
    {
      MutexLock lock(mutex_);
      const Deadline next = After(kLookEvery);
      while (!poked_ && !closed_ && !wanted_.known() && changed_.WaitUntil(mutex_, next)) {
      }
      if (closed_) return;
      poked_ = false;
      wanted = std::exchange(wanted_, {});
    }
    if (wanted.known()) LoadForWaitingCalls(wanted);
    saver_.Poll(claimed_seat());
    engine_.room.Wake(kRunTopic);
  }
}

void CheckpointManager::LoadForWaitingCalls(ServerIndex seat) {
  const absl::Status status =
      Load(seat, 0, [&] { return RestoreNewest(folder_, seat, engine_.budget); });
  if (!status.ok()) LogWarning(Cat("cannot restore: ", status.message()));
}

absl::Status CheckpointManager::Load(ServerIndex seat, uint64_t run,
                                     const std::function<absl::StatusOr<Restored>()>& restore) {
  {
    MutexLock lock(mutex_);
    loading_ = true;
    wanted_ = {};
    while (serving_ > 0) changed_.Wait(mutex_);
  }
  engine_.steps.LeaveRun();
  engine_.store.Clear();
  engine_.uploads.Clear();
  absl::StatusOr<Restored> restored = restore();
  absl::Status status = restored.status();
  if (status.ok()) {
    engine_.steps.Restore(restored->image.job);
    status = install_();
  }
  if (status.ok()) {
    engine_.store.Import(restored->image);
    engine_.uploads.Import(restored->image.uploads);
    engine_.steps.BeginRun(run);
    saver_.Begin(*restored, seat);
    if (!restored->parts.empty()) {
      LogInfo(Cat("restored step ", restored->image.job.step, " from ",
                  folder_.PathOf(restored->parts[seat.index % restored->parts.size()])));
    }
  }
  {
    MutexLock lock(mutex_);
    loading_ = false;
    empty_ = !status.ok();
    loaded_ = seat;
    origin_ = status.ok() ? restored->parts : PartNames();
  }
  // If a run could not begin, another checkpoint may still do for the calls that wait.
  status.ok() || run != 0 ? engine_.room.Wake(kRestoreTopic)
                          : engine_.room.Fail(kRestoreTopic, status);
  return status;
}

absl::Status CheckpointManager::Close(const absl::Status& why) {
  {
    MutexLock lock(mutex_);
    if (std::exchange(closed_, true)) return absl::OkStatus();
    why_closed_ = why;
    changed_.NotifyAll();
    while (serving_ > 0) changed_.Wait(mutex_);
  }
  if (worker_.joinable()) worker_.join();
  const ServerIndex seat = claimed_seat();
  absl::Status status = seat.known() ? saver_.SaveChanges(seat) : absl::OkStatus();
  MutexLock lock(mutex_);
  claim_.reset();
  return status;
}

}  // namespace sluice::checkpoint
