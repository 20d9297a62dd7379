#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>

#include "server/checkpoint/engine_parts.h"
#include "server/checkpoint/save_names.h"

namespace sluice::checkpoint {

// Decides when to save, by --checkpoint-every and by requests, and answers the requests. A
// synchronous job is held at each step that is to be saved until its snapshot is taken, so all
// servers save the same step, however slow their disks are. Thread-safe.
class SaveSchedule {
 public:
  // `wake` wakes the checkpoint thread.
  SaveSchedule(const EngineParts& engine, const SaveNames& names, std::function<void()> wake)
      : engine_(engine), names_(names), wake_(std::move(wake)) {}

  // Finishes or parks the call.
  void Serve(const CallPtr& call, const CheckpointCommand& command);
  // Finishes the call once what has changed is on disk, or could not be written.
  void SaveThenFinish(const CallPtr& call);
  // Whether the job has reached a point that the schedule or a request wants saved.
  bool IsDue() const;

  // The rest is for the Saver.

  struct Due {
    bool wanted = false;
    // Set if a client wants a save even if nothing has changed, to the `again` for its name.
    std::optional<uint64_t> forced;
    // The file must not build on earlier ones.
    bool full = false;
    // The save that answers the requests if no new one is needed.
    uint64_t last_save = 0;
  };
  // Chooses the requests that the next call of LetGo answers.
  Due Choose(uint64_t progress);
  // Returns the number of the new save.
  uint64_t BeginSave();
  // Answers the chosen requests with `save`, and lets the job go on from `progress`.
  void LetGo(uint64_t progress, uint64_t save);
  void EndSave(uint64_t save, const absl::Status& status);

  // The engine has been restored, so the requests that wait fail.
  void Begin();
  // For a backup that becomes the primary.
  void TakeOver();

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

  const EngineParts engine_;
  const SaveNames& names_;
  const std::function<void()> wake_;
  // The lowest progress at which the schedule or a request wants a snapshot.
  std::atomic<uint64_t> next_wanted_ = kNever;

  Mutex mutex_;
  uint64_t scheduled_ ABSL_GUARDED_BY(mutex_) = kNever;
  StepHold scheduled_hold_ ABSL_GUARDED_BY(mutex_);
  std::map<uint64_t, ClientHold> client_holds_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<SaveRequest>> requests_ ABSL_GUARDED_BY(mutex_);
  // Saves count from the one after `first_`.
  uint64_t first_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t begun_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t ended_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t last_good_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status error_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::checkpoint
