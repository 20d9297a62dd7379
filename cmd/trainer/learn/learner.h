#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "cmd/trainer/learn/model.h"
#include "cmd/trainer/learn/options.h"
#include "sluice/client.h"
#include "sluice/communicator.h"

namespace sluice::trainer {

// This process's part in training a model: the step as a program, and the links to the others.
class Learner {
 public:
  struct Setup {
    Strategy strategy = Strategy::kAllReduce;
    Optimizer optimizer;
    std::vector<Place> places = {Place::Host()};
    int threads = 0;
    Job job;
    // For the meeting of the ranks too.
    ClientOptions client;
    bool share_gpu = false;
    bool insecure = false;
    // Of the data and settings, which the ranks of a synchronous job on servers must share.
    int64_t fingerprint = 0;
  };

  // Waits for the servers and the other ranks.
  static absl::StatusOr<std::unique_ptr<Learner>> Create(Setup setup, Model initial);

  Learner(Setup setup, Model initial) : setup_(std::move(setup)), model_(std::move(initial)) {}

  // Takes step number `step`, from 0, and returns the sum of this process's losses. `next` is the
  // input that follows, if any: its rows come back from the servers with this step's reply.
  absl::StatusOr<double> Step(int64_t step, const StepInput& input, const StepInput* next);

  // Ends this rank's training. Rank 0 waits for the others, and gets the model.
  absl::StatusOr<std::optional<Model>> Finish();

  const Setup& setup() const { return setup_; }
  // Unless they are on the servers, its scopes hold each dense parameter and its ops::StateOf.
  ParallelExecutor& executor() { return *executor_; }
  // Null when the table is on the servers.
  ops::LocalTable* local_table() { return table_ ? &*table_ : nullptr; }

 private:
  bool dense_on_servers() const { return setup_.strategy == Strategy::kServers; }

  absl::Status JoinServers();
  absl::StatusOr<uint64_t> StepsOnServers();
  absl::Status CheckSameJob();
  absl::Status AwaitOthers();
  absl::Status JoinRing();
  absl::Status BuildExecutor();
  absl::Status PullFirst(const StepInput& input);
  absl::Status CollectWeights();

  const Setup setup_;
  Model model_;
  std::optional<Client> client_;
  std::optional<Communicator> communicator_;
  std::optional<ops::LocalTable> table_;
  std::optional<ParallelExecutor> executor_;  // Last: it refers to the three above.
  bool has_rows_ = false;                     // Whether the coming step's reads have been made.
};

}  // namespace sluice::trainer
