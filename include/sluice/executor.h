#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "sluice/pending.h"
#include "sluice/program.h"
#include "sluice/scope.h"

namespace sluice {

class Client;
class Communicator;

namespace internal {
struct ExecutorState;
}

struct ExecutorOptions {
  // One replica runs on each: all on the CPU, or all on GPUs.
  std::vector<Place> places;
  // Runs once, on the first place. Every place gets a copy of what it writes.
  Program startup;
  Program program;

  // Tensors that `startup` writes or `scope` holds. Every replica starts with those of rank 0's
  // first place, and GradientOf(each), dense or SelectedRows, is summed after its last write.
  std::vector<std::string> parameters;
  // Parameters that ops keep outside the scope. Their gradients are summed too.
  std::vector<std::string> tables;
  // If set, GradientOf(loss) is float32 [1]: the replica's share of the whole batch. When the loss
  // is a mean over the replica's rows, summed gradients are then those of the whole batch's mean.
  std::string loss;

  // Place i keeps its variables in the child "place_i", and falls back to this scope.
  Scope scope;
  // Variables that stay in host memory on a GPU too, such as ids.
  std::vector<std::string> host_variables;

  // Joins the executors of several processes. It must have the same places, and outlive the
  // executor. Without one, the places of this process are all the replicas.
  Communicator* communicator = nullptr;
  // Dense gradients share an allreduce until together they reach this size.
  size_t bucket_bytes = 4 * kMiB;
  // Including the one that calls Run. 0 chooses by the numbers of cores and places.
  int threads = 0;
};

// One place's part of a batch.
struct Feed {
  std::vector<NamedVariable> variables;
  int64_t samples = 1;
};

// Cuts tensors into `parts` feeds of nearly equal size, without copying elements. A sample is a row
// or, in a tensor with LoD, a top-level sequence.
absl::StatusOr<std::vector<Feed>> SplitBatch(const std::vector<NamedVariable>& batch, int parts);

struct RunOptions {
  // The samples of all processes together. Give it on every rank or on none: it saves a collective.
  std::optional<int64_t> total_samples;
};

// Runs a program on every place, each op as soon as its inputs are ready. Use it from one thread at
// a time.
class ParallelExecutor {
 public:
  // Runs the start-up program and broadcasts the parameters.
  static absl::StatusOr<ParallelExecutor> Create(ExecutorOptions options);

  ParallelExecutor(ParallelExecutor&&) noexcept;
  ParallelExecutor& operator=(ParallelExecutor&&) noexcept;
  ~ParallelExecutor();

  // Takes one feed for each place, or none. Returns host copies, as result[fetch][place], once all
  // work has finished, on GPUs too.
  //
  // A variable that the program reads before writing it comes from the feed or else from the scope,
  // and its last value goes to the place's scope for the next run. When an op fails, no other
  // starts, those that are running finish, and only changes made in place remain.
  absl::StatusOr<std::vector<std::vector<Variable>>> Run(
      const std::vector<Feed>& feeds = {}, const std::vector<std::string>& fetches = {},
      const RunOptions& options = {});

  // The variables of places[place_index].
  Scope scope(int place_index) const;

  // The graph of ops and variable versions, with the ops that the executor added.
  std::string ToGraphviz() const;

  // StopTrace returns the ops run since StartTrace, as JSON that Perfetto opens.
  void StartTrace();
  std::string StopTrace();

 private:
  friend struct internal::ExecutorState;

  explicit ParallelExecutor(std::unique_ptr<internal::ExecutorState> state);

  std::unique_ptr<internal::ExecutorState> state_;
};

// One round trip to the pservers.
struct ExchangeOptions {
  // Reads the rows of `table` that the int64 variable `ids` lists into the variable `output`.
  struct Lookup {
    std::string table;
    std::string ids;
    std::string output;
  };

  // Parameters and tables whose gradients, summed over the places, are pushed.
  std::vector<std::string> push;
  // False when a later op pushes more of this step's gradients.
  bool end_step = true;
  // Read after the push has applied. Parameters go to the variables of the same names.
  std::vector<std::string> pull;
  std::vector<Lookup> lookups;
  // Lookups create no rows.
  bool read_only = false;
  // If set, gives the StepOptions::position of each push.
  std::function<std::string()> position;
  // If set, sees each call as it starts, so that another thread can cancel it.
  std::function<void(const Pending&)> on_start;
};

// A joint op that sends and receives without holding a thread. Such ops run in program order.
// `client` must outlive the executor.
Op ExchangeOp(Client& client, ExchangeOptions exchange);

}  // namespace sluice
