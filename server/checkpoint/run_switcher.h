#pragma once

#include <functional>

#include "server/checkpoint/restorer.h"

namespace sluice::checkpoint {

// This server's side of the Resume rounds, by which a trainer's client has all servers of a
// synchronous job begin one run from one checkpoint. docs/protocol.md describes the rounds.
// Thread-safe.
class RunSwitcher {
 public:
  // `wake` wakes the checkpoint thread.
  RunSwitcher(const EngineParts& engine, const Folder& folder, Saver& saver, Restorer& restorer,
              std::function<void()> wake)
      : engine_(engine),
        folder_(folder),
        saver_(saver),
        restorer_(restorer),
        wake_(std::move(wake)) {}

  // Finishes the call, or parks it for the checkpoint thread if it needs the disk.
  void Serve(const CallPtr& call, const ResumeCommand& resume);
  // For the checkpoint thread.
  void ServeWaitingCalls();

 private:
  void Answer(const CallPtr& call, const ResumeCommand& resume);
  absl::Status Switch(const ResumeCommand& resume);
  // Whether a run from `files` can begin with what the engine holds.
  bool CanKeepState(const FileNames& files);
  void BeginRunWithSameState(uint64_t run);
  absl::Status BeginRun(const ResumeCommand& resume, ServerIndex server);
  absl::Status FollowRun(const ResumeCommand& resume, ServerIndex server);
  absl::Status SaveBeforeLeaving(const ResumeCommand& resume, ServerIndex server);

  const EngineParts engine_;
  const Folder& folder_;
  Saver& saver_;
  Restorer& restorer_;
  const std::function<void()> wake_;
};

}  // namespace sluice::checkpoint
