#pragma once

#include <shared_mutex>
#include <vector>

#include "server/store/store.h"
#include "server/training/steps.h"

namespace sluice {

// Serves the requests that touch parameters: checks them, hands their gradients to the step rules,
// and reads. Thread-safe. Each method that takes a CallPtr finishes or parks the call.
class Training {
 public:
  Training(Store& store, Steps& steps, std::shared_mutex& weights, ThreadPool& pool,
           MemoryBudget budget)
      : store_(store), steps_(steps), weights_(weights), pool_(pool), budget_(std::move(budget)) {}

  void Declare(const CallPtr& call);
  void Train(const CallPtr& call);
  absl::Status SetLearningRate(const v1::SetLearningRate& request);

 private:
  // The parameter of each of a Train call's values, then of each name that it pulls.
  using Targets = std::vector<std::shared_ptr<DeclaredParameter>>;

  // Each returns false if it parked the call.
  absl::StatusOr<bool> DeclareOrJoin(const CallPtr& call);
  absl::StatusOr<bool> Resolve(const CallPtr& call, Targets& targets);

  absl::Status Push(Call& call, const Targets& targets);
  absl::Status Read(Call& call, const Targets& targets);

  Store& store_;
  Steps& steps_;
  std::shared_mutex& weights_;
  ThreadPool& pool_;
  const MemoryBudget budget_;
};

}  // namespace sluice
