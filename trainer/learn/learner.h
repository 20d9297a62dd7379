#pragma once

#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "trainer/learn/local_checkpointer.h"
#include "trainer/learn/model.h"
#include "trainer/learn/process_group.h"
#include "trainer/learn/pserver_client.h"
#include "trainer/learn/setup.h"
#include "trainer/learn/stop_request.h"

namespace sluice::trainer {

// Trains a model in this process. It owns the program of one step, and the connections to the
// servers and the other ranks. After an error it cannot be used again, but a new Learner may be
// able to resume: see Diagnose.
class Learner {
 public:
  Learner(Setup setup, Model initial, StopRequest& stop);

  // Waits for the servers and the other ranks, and restores what the job has saved.
  absl::Status Join();

  // Takes step number steps(), from 0, and returns the sum of this process's losses. `next` is the
  // input that follows, if any: its rows come back from the servers with this step's reply.
  absl::StatusOr<double> Step(const StepInput& input, const StepInput* next);
  // Saves if that is due. Fails with CANCELLED once a signal has stopped the training.
  absl::Status BetweenSteps();

  // Ends this rank's training. Rank 0 waits for the others, and gets the model.
  absl::StatusOr<std::optional<Model>> Finish();
  // Leaves the job. Call it only after the model has been saved or scored, because until then the
  // job can still take back a rank that dies.
  absl::Status Leave();

  // Returns the cause of an error from the calls above. It is ABORTED if a new Learner can resume.
  absl::Status Diagnose(const absl::Status& error) const;

  const Setup& setup() const { return setup_; }
  // The steps that this rank has taken, including those from before a restart.
  int64_t steps() const { return steps_; }
  bool has_stepped() const { return step_time_ != absl::ZeroDuration(); }
  ParallelExecutor& executor() { return *executor_; }

 private:
  bool dense_on_servers() const { return setup_.strategy == Strategy::kServers; }

  absl::Status JoinGroup();
  absl::Status BuildExecutor();
  absl::Status ResumeLocalState();
  absl::Status PullFirst(const StepInput& input);
  absl::Status CollectWeights();

  const Setup setup_;
  Model model_;
  StopRequest& stop_;
  // Each of the next five members may refer to those before it, so their order matters.
  std::optional<PserverClient> servers_;
  ProcessGroup group_;
  std::optional<ops::LocalTable> table_;
  std::optional<ParallelExecutor> executor_;
  std::optional<LocalCheckpointer>
      // Present only if there is local state, and the job takes checkpoints.
      checkpointer_;

  bool checkpoints_;
  int64_t steps_ = 0;
  absl::Duration step_time_;
  bool has_rows_ = false;  // Whether the coming step's reads have been made.
  absl::Status last_save_;
};

}  // namespace sluice::trainer
