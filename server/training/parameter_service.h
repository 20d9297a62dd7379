#pragma once

#include <memory>
#include <vector>

#include "server/training/held_pushes.h"
#include "server/training/job_monitor.h"
#include "server/training/parameter_reader.h"
#include "server/training/push_reserver.h"
#include "server/training/step_coordinator.h"

namespace sluice {

// Serves the commands that declare, push to and read parameters. Each Serve finishes or parks the
// call, which owns the command. Thread-safe.
class ParameterService {
 public:
  struct Dependencies {
    const MemoryBudget& budget;
    ThreadPool& pool;
    Workers& workers;
    CommitPoint& commit_point;
    Variables& variables;
    Applier& applier;
    StepCoordinator& steps;
    JobMonitor& monitor;
    PushReserver& reserver;
    WaitQueue& waiting;
    Mode mode;
    int trainers;
  };

  explicit ParameterService(const Dependencies& dependencies)
      : with_(dependencies),
        held_(dependencies.waiting, dependencies.commit_point.journal()),
        reader_(dependencies.budget, dependencies.pool, dependencies.commit_point,
                dependencies.variables) {}

  void Serve(const CallPtr& call, DeclareCommand& declare);
  void Serve(const CallPtr& call, TrainCommand& train);
  void Serve(const CallPtr& call, ConfirmCommand& confirm) { held_.Serve(call, confirm); }
  void Serve(const CallPtr& call, SetLearningRateCommand& command);

  ParameterReader& reader() { return reader_; }

 private:
  // The parameters that a TrainCommand names, in the order of its three lists.
  struct Targets : ParameterReader::Targets {
    std::vector<ParameterPtr> gradients;
  };
  using TargetsPtr = std::shared_ptr<const Targets>;

  absl::Status Redeclare(Call& call, DeclaredParameter& inherited, const v1::Declare& declaration);

  // These return false or null if they parked the call until a parameter is declared.
  absl::StatusOr<bool> DeclareOrJoin(const CallPtr& call, DeclareCommand& declare);
  absl::StatusOr<TargetsPtr> Resolve(const CallPtr& call, const TrainCommand& train);
  // Other servers take their parts of a push that its client sent without knowing of a drop, so
  // this one must take the rest of its own. Returns whether there was anything to leave out.
  bool LeaveOutDropped(TrainCommand& train) const;
  absl::StatusOr<ParameterPtr> FindTarget(const CallPtr& call, const char* verb,
                                          const std::string& name, bool waits);

  // A TrainCommand's two halves, each of which starts once the step rule lets the caller go on.
  // `reserved` is the share of a push that was held, and otherwise null.
  void StartPush(const CallPtr& call, const TargetsPtr& targets, Work work,
                 const std::shared_ptr<Share>& reserved);
  void StartRead(const CallPtr& call, const TargetsPtr& targets);

  // Checks the gradients, and reserves what applying them needs.
  absl::StatusOr<Share> Reserve(const Caller& caller, TrainCommand& train, const Targets& targets,
                                uint64_t bytes);
  void Push(const CallPtr& call, const TargetsPtr& targets, Share share);

  const Dependencies with_;
  HeldPushes held_;
  ParameterReader reader_;
};

}  // namespace sluice
