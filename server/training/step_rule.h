#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "sluice/options.h"

namespace sluice {

// The rule of the job's mode, as a state machine: from the steps that each trainer has ended, it
// says when a synchronous step is due and which trainers must wait. It has no lock, clock, thread
// or tensor. Not thread-safe.
class StepRule {
 public:
  static constexpr uint64_t kNoLimit = UINT64_MAX;

  // How far a hold lets the job go. Where there are several, the lowest numbers count.
  struct Limit {
    // No synchronous step after this one begins to apply.
    uint64_t last_applied = kNoLimit;
    // A trainer that has ended this many steps waits. With 0, all do.
    uint64_t trainers_wait_at = kNoLimit;
  };

  struct Trainer {
    // The job's step that it last ended.
    uint64_t steps = 0;
    // Whether others wait for it.
    bool active = false;
  };

  // Ranks below `trainers` are active from the start. `staleness` counts in Mode::kSsp only.
  StepRule(Mode mode, int trainers, int staleness);

  // A trainer that joins late, or returns, starts at the step of the slowest.
  void Activate(int rank);
  void Deactivate(int rank);
  void EndStep(int rank);

  // Requires step_is_due().
  void BeginApply() { applying_ = true; }
  void EndApply(bool applied);

  // Returns the number that RemoveHold takes.
  uint64_t AddHold(Limit limit);
  void RemoveHold(uint64_t hold);

  // Returns whether a trainer that had to wait may have been released since the last call.
  bool TakeRelease();

  // Replaces all progress. The holds stay.
  void Restore(uint64_t applied, std::map<int, Trainer> trainers);

  // A trainer that is `replaying` pushes that have applied before is not held to the staleness.
  bool MustWait(int rank, bool replaying = false) const;
  bool step_is_due() const;
  // Whether trainers wait for a hold, and not for each other.
  bool held() const;
  // Whether the applied steps have reached some hold's limit.
  bool at_limit() const;

  Mode mode() const { return mode_; }
  bool synchronous() const { return mode_ == Mode::kSync; }
  bool applying() const { return applying_; }
  // Synchronous steps applied; 0 in the other modes.
  uint64_t applied() const { return applied_; }
  // The step that the whole job has reached.
  uint64_t step() const { return synchronous() ? applied_ : slowest(); }

  const Trainer& trainer(int rank) const { return trainers_.at(rank); }
  int active() const;
  bool any_active() const { return !active_at_.empty(); }
  // The fewest steps that an active trainer has ended, or the most of any if none is active.
  uint64_t slowest() const { return any_active() ? active_at_.begin()->first : fastest_; }
  uint64_t fastest() const { return fastest_; }
  bool IsAmongSlowest(int rank) const;
  bool IsAloneSlowest(int rank) const;

 private:
  void Uncount(const Trainer& trainer);

  const Mode mode_;
  const int staleness_;
  std::map<int, Trainer> trainers_;
  // How many active trainers have ended each number of steps.
  std::map<uint64_t, int> active_at_;
  uint64_t fastest_ = 0;
  uint64_t applied_ = 0;
  bool applying_ = false;
  // The step at the last TakeRelease. Empty if a hold has released trainers since.
  std::optional<uint64_t> released_ = 0;

  std::map<uint64_t, Limit> holds_;
  uint64_t last_hold_ = 0;
  Limit limit_;
};

}  // namespace sluice
