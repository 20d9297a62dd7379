#pragma once

#include <optional>

#include "server/checkpoint/engine_parts.h"
#include "server/checkpoint/folder.h"

namespace sluice::checkpoint {

// Names a server's saves. The servers of a synchronous job must give one save the same name, and a
// save of a step must not mix with an earlier one of that step that was cut short. Thread-safe.
class SaveNames {
 public:
  SaveNames(const EngineParts& engine, const Folder& folder) : engine_(engine), folder_(folder) {}

  // The engine has been restored to `step`. A synchronous job that saves before its trainers have
  // come puts `idle_run` into the names.
  void Begin(uint64_t idle_run, uint64_t step, ServerIndex server);
  // The same for a backup that takes over, whose job may be in a later run.
  void TakeOver(uint64_t idle_run);
  uint64_t idle_run() const;

  // `again` is what a request asks for.
  absl::StatusOr<FileName> Choose(uint64_t step, ServerIndex server, std::optional<uint64_t> again);
  // The name that a synchronous job's save would have now, if nobody asked for it.
  FileName OfNextSave(const Catalog& catalog, ServerIndex server) const;
  // The lowest FileName::again that no save of `step` has had or passed.
  uint64_t UnusedAgain(uint64_t step) const;
  // Whether a synchronous job's current step has this server's file under that `again`.
  bool IsOnDisk(uint64_t again, ServerIndex server) const;

 private:
  uint64_t RunOfFiles() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsLastNamed(uint64_t step) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  FileName FreeNameOfStep(const Catalog& catalog, uint64_t step, ServerIndex server) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const EngineParts engine_;
  const Folder& folder_;

  mutable Mutex mutex_;
  uint64_t idle_run_ ABSL_GUARDED_BY(mutex_) = 1;
  // Of the last step that was saved, the name with the highest `again`.
  std::optional<FileName> last_named_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice::checkpoint
