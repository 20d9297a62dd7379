#pragma once

#include <functional>
#include <optional>

#include "server/checkpoint/chain.h"
#include "server/checkpoint/engine_parts.h"
#include "server/checkpoint/reading.h"
#include "server/checkpoint/save_names.h"
#include "server/checkpoint/save_schedule.h"

namespace sluice::checkpoint {

// Takes a snapshot of the engine when its schedule says so, and writes it to the folder.
//
// Thread-safe, but the methods marked so belong to the checkpoint thread, which `wake` wakes.
class Saver {
 public:
  // `confirm_claim` fails if the folder is no longer this server's to write to.
  Saver(const EngineParts& engine, const Folder& folder, std::function<void()> wake,
        std::function<absl::Status()> confirm_claim)
      : engine_(engine),
        folder_(folder),
        confirm_claim_(std::move(confirm_claim)),
        names_(engine, folder),
        schedule_(engine, names_, std::move(wake)),
        chain_(folder) {}

  SaveSchedule& schedule() { return schedule_; }
  const SaveNames& names() const { return names_; }
  void Report(sluice::v1::ServerStatus::Checkpoints& status) const;

  // Checkpoint thread: saves if the schedule or a request says so.
  void Poll(ServerIndex server);
  // Checkpoint thread: for a server that stops or leaves its run. Saves, if it may and anything has
  // changed, and lets its newest file stand for any later save of that step by the other servers.
  absl::Status SaveFinal(ServerIndex server);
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
  // Where the engine stood at a snapshot.
  struct Moment {
    uint64_t changes = 0;
    uint64_t progress = 0;
  };

  // The commit point's changes that call for a save. In a synchronous job, a trainer's Finish does
  // not.
  uint64_t Changes() const;
  bool HasChangesToSave() const;
  // Has a restore of the newest file find the job ended, if it has.
  void NoteEndOfJob();

  // `again` is what a request asks for.
  absl::Status Save(ServerIndex server, std::optional<uint64_t> again);
  // Whether the job can train while the snapshot lives. If so, the applier has room for that.
  bool ReserveToTrainBeside(const Snapshot& snapshot) const;
  // Tells the uploads where their parts are in `file`, which has become this server's newest.
  void LinkUploads(const FileName& file);
  Snapshot TakeSnapshot(Moment& moment);
  absl::Status Write(Snapshot snapshot, const FileName& name);

  const EngineParts engine_;
  const Folder& folder_;
  const std::function<absl::Status()> confirm_claim_;
  SaveNames names_;
  SaveSchedule schedule_;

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
  sluice::v1::ServerStatus::Checkpoints report_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> newest_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::checkpoint
