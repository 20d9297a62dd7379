#pragma once

#include <functional>
#include <map>
#include <memory>

#include "server/training/edit.h"
#include "server/training/edit_gate.h"
#include "server/training/step_coordinator.h"

namespace sluice {

// Serves the commands that edit parameters and look through tables. It keeps an edit of several
// servers from its RESERVE to its COMMIT, and meanwhile holds a synchronous job, so that all
// servers make the edit between the same two steps. Thread-safe.
class EditService {
 public:
  struct Dependencies {
    Edit::Dependencies edits;
    StepCoordinator& steps;
    EditGate& gate;
    WaitQueue& waiting;
    bool holds_steps;
    // Whether the step that has applied is still to be saved. An edit comes after that.
    std::function<bool()> save_is_due;
    std::function<uint64_t()> run;
  };

  explicit EditService(Dependencies dependencies) : with_(std::move(dependencies)) {}

  void Serve(const CallPtr& call, EditCommand& command);
  void Serve(const CallPtr& call, ScanCommand& scan);
  void Serve(const CallPtr& call, FindRowsCommand& find);

  // These give up reserved edits: those of a client that is gone, those whose calls would have
  // ended by now, and all.
  void Release(uint64_t client);
  void ReleaseExpired();
  void ReleaseAll();

 private:
  struct Reserved {
    // Null for one that was cancelled before it came.
    std::unique_ptr<Edit> edit;
    Deadline until;
    EditGate::Pass pass;
    StepHold hold;
    // Keeps the names counted.
    std::shared_ptr<void> memory;
    // Has the backups give the edit up, unless it was committed.
    std::shared_ptr<void> on_backups;
  };
  // By client and ticket.
  using Key = std::pair<uint64_t, uint64_t>;
  using ReservedEdits = std::map<Key, Reserved>;

  absl::Status Apply(Call& call, EditCommand& command);
  absl::Status Reserve(Call& call, EditCommand& command);
  void Reach(const CallPtr& call, const EditCommand& command);
  absl::Status Commit(Call& call, const Key& key);
  void Cancel(const Key& key, Deadline until);
  void ReleaseIf(absl::FunctionRef<bool(const Key&, const Reserved&)> matches);
  absl::StatusOr<std::shared_ptr<Table>> FindTable(const std::string& name) const;

  const Dependencies with_;

  Mutex mutex_;
  ReservedEdits reserved_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
