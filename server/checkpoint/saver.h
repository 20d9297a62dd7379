#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "server/checkpoint/chain.h"
#include "server/checkpoint/engine_parts.h"
#include "server/checkpoint/reading.h"

namespace sluice::checkpoint {

// Decides when to save, and saves. A synchronous job is held at each step that is to be saved until
// its snapshot is taken, so all servers save the same step, however slow their disks are.
//
// Thread-safe, but the methods marked so belong to the checkpoint thread, which `wake` wakes.
class Saver {
 public:
  // `confirm_claim` fails if the folder is no longer this server's to write to.
  Saver(const EngineParts& engine, const Folder& folder, std::function<void()> wake,
        std::function<absl::Status()> confirm_claim)
      : engine_(engine),
        folder_(folder),
        wake_(std::move(wake)),
        confirm_claim_(std::move(confirm_claim)),
        chain_(folder) {}

  // Finishes or parks the call.
  void Serve(const CallPtr& call, const CheckpointCommand& command);
  // Finishes the call once what has changed is on disk, or could not be written.
  void SaveThenFinish(const CallPtr& call);
  // Whether the job has reached a point that the schedule or a request wants saved.
  bool IsDue() const;
  void Report(sluice::v1::ServerStatus::Checkpoints& status) const;

  // Checkpoint thread: saves if the schedule or a request says so.
  void Poll(ServerIndex server);
  // Checkpoint thread: for a server that stops or leaves its run. Saves, if it may and anything has
  // changed, and lets its newest file stand for any later save of that step by the other servers.
  absl::Status SaveFinal(ServerIndex server);
  // Checkpoint thread: the name that a synchronous job's save would have now, if nobody asked for
  // it.
  FileName NameOfNextSave(const Catalog& catalog, ServerIndex server) const;
  // Checkpoint thread: whether this process has saved the step and run of `file` since Begin, and
  // no other since.
  bool HasJustSaved(const FileName& file) const {
    return wrote_ && newest_file_ && newest_file_->IsSameStep(file);
  }
  // Checkpoint thread: the engine now holds `restored`.
  void Begin(const Restored& restored, ServerIndex server);

  // For a backup: what it needs in order to save as this server would, once it takes over.
  void ExportLive(sluice::v1::CopyState::Checkpoints& state, JobImage& restored_job) const;
  void TakeOver(const sluice::v1::CopyState::Checkpoints& state, JobImage restored_job);

 private:
  static constexpr uint64_t kNever = UINT64_MAX;

  // A call that waits for a snapshot.
  struct SaveRequest {
    uint64_t step = 0;
    // Saves even if nothing has changed.
    bool forced = false;
    Deadline deadline;
    // How often the client was told that this step has been saved. It goes into the new name.
    uint64_t again = 0;
    // The file must not build on earlier ones.
    bool full = false;
    EditGate::Pass pass;
    StepHold hold;
    // The checkpoint thread found its step reached, before taking the snapshot.
    bool ready = false;
    // The number of the save that answers it, once its snapshot is taken.
    std::optional<uint64_t> save;
  };
  // Keeps the job at its step between a client's HOLD and its SAVE.
  struct ClientHold {
    StepHold hold;
    EditGate::Pass pass;
    Deadline until;
  };
  // Where the engine stood at a snapshot.
  struct Moment {
    uint64_t changes = 0;
    uint64_t progress = 0;
  };

  bool synchronous() const;
  // What --checkpoint-every counts: steps, or in a plain store, changes.
  uint64_t Progress() const;

  // Calls `serve` once no edit is under way. None begins while the pass lives.
  using WithPass = std::function<void(const CallPtr&, const EditGate::Pass&)>;
  void AfterEdits(const CallPtr& call, const EditGate::Pass& pass, const WithPass& serve);
  void HoldOrRequest(const CallPtr& call, const CheckpointCommand& command,
                     const EditGate::Pass& pass);
  void AddRequest(const std::shared_ptr<SaveRequest>& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AwaitSnapshot(const CallPtr& call, const std::shared_ptr<SaveRequest>& request);
  // With `reports_error`, a save that failed fails the call.
  void AwaitDisk(const CallPtr& call, uint64_t save, bool reports_error);
  void ScheduleAfter(uint64_t progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UpdateNextWanted() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Answers the requests that are ready with `save`, and lets the job go on from `progress`.
  void AnswerRequests(uint64_t progress, uint64_t save);

  // The commit point's changes that call for a save. In a synchronous job, a trainer's Finish does
  // not.
  uint64_t Changes() const;
  bool HasChangesToSave() const;
  // Has a restore of the newest file find the job ended, if it has.
  void NoteEndOfJob();
  // Marks the requests that the next save answers. If one is forced, returns its `again`.
  std::optional<uint64_t> ChooseRequests(uint64_t progress) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsSavedAlready(uint64_t again, ServerIndex server) const;

  // `again` is what a request asks for.
  absl::Status Save(ServerIndex server, std::optional<uint64_t> again);
  // Whether the job can train while the snapshot lives. If so, the applier has room for that.
  bool ReserveToTrainBeside(const Snapshot& snapshot) const;
  // Tells the uploads where their parts are in `file`, which has become this server's newest.
  void LinkUploads(const FileName& file);
  Snapshot TakeSnapshot(Moment& moment);
  bool IsLastNamed(uint64_t step) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint64_t RunOfFiles() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  FileName FreeNameOfStep(const Catalog& catalog, uint64_t step, ServerIndex server) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<FileName> ChooseName(uint64_t step, ServerIndex server,
                                      std::optional<uint64_t> again);
  absl::Status Write(Snapshot snapshot, const FileName& name);

  const EngineParts engine_;
  const Folder& folder_;
  const std::function<void()> wake_;
  const std::function<absl::Status()> confirm_claim_;
  // The lowest progress at which the schedule or a request wants a snapshot.
  std::atomic<uint64_t> next_wanted_ = kNever;

  // These belong to the checkpoint thread.

  Chain chain_;
  // A server that outlives its job has saved at the end of that.
  bool saved_end_ = false;

  // The last good save, and what Changes() was in it.
  std::optional<FileName> newest_file_;
  std::optional<uint64_t> saved_;
  // That file was written and not restored.
  bool wrote_ = false;
  // This server has no file yet in the folder's newest checkpoint.
  bool lacks_file_ = false;

  mutable Mutex mutex_;
  // A plain store that restores a job's checkpoint carries the job's progress into its own.
  JobImage restored_job_ ABSL_GUARDED_BY(mutex_);
  // As in Preamble.
  uint64_t job_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t scheduled_ ABSL_GUARDED_BY(mutex_) = kNever;
  StepHold scheduled_hold_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, ClientHold> client_holds_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<SaveRequest>> requests_ ABSL_GUARDED_BY(mutex_);
  // The run in the files' names if a synchronous job saves before its trainers have come.
  uint64_t idle_run_ ABSL_GUARDED_BY(mutex_) = 1;
  // Of the last step that was saved, the name with the highest `again`.
  std::optional<FileName> last_named_ ABSL_GUARDED_BY(mutex_);
  // Saves count from the one after `first_`.
  uint64_t first_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t begun_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ended_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t last_good_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
  sluice::v1::ServerStatus::Checkpoints report_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> newest_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::checkpoint
