#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "sluice/server.h"
#include "trainer/learn/local_state.h"
#include "trainer/learn/process_group.h"
#include "trainer/learn/setup.h"

namespace sluice::trainer {

// Checkpoints what the ranks hold themselves under the hybrid and allreduce strategies. Rank 0 puts
// it on the job's servers or, if there are none, on a server inside this process, so that all
// checkpoints have one format. Every rank must make the same calls.
class LocalCheckpointer {
 public:
  // `servers` may be null.
  LocalCheckpointer(const Setup& setup, ProcessGroup& group, LocalState state, Client* servers)
      : setup_(setup), group_(group), state_(state), store_(servers) {}

  // Gives every rank the state that was saved, if any, and returns its steps.
  absl::StatusOr<int64_t> Restore();

  // Returns whether any rank wants to stop. Asking costs a collective, so the ranks ask only now
  // and then, and always at the same step.
  absl::StatusOr<bool> AgreeToStop(int64_t steps, bool wanted, absl::Duration step_time);

  // Starts a save, and returns once the state is copied. If the save fails, that is logged as a
  // warning, and training goes on.
  absl::Status SaveInBackground(int64_t steps);
  // Saves, and returns once the checkpoint is on disk.
  absl::Status Save(int64_t steps);

 private:
  absl::Status OpenOwnStore();
  // Reads the saved state on rank 0. Returns its position, which is empty if nothing was saved.
  absl::StatusOr<std::string> Load(const Scope& into);
  absl::Status BeginSave(int64_t steps);
  absl::Status AwaitSave();

  const Setup& setup_;
  ProcessGroup& group_;
  const LocalState state_;
  Client* store_;
  std::optional<Server> own_server_;
  std::optional<Client> own_client_;

  int64_t restored_ = 0;
  int64_t next_stop_vote_ = 0;
  std::optional<Pending> saving_;
};

}  // namespace sluice::trainer
