#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "proto/replication.pb.h"
#include "server/call.h"
#include "server/image.h"
#include "server/training/step_rule.h"

namespace sluice {

// Who the job's trainers are: which client speaks for each rank, whether it is connected or has
// finished, and what it has pushed. It tells the step rule who takes part. Not thread-safe.
class Membership {
 public:
  static constexpr int kMaxTrainers = 65536;

  struct Trainer {
    int rank() const { return work.rank; }
    // Takes part in steps: it has not finished and, outside synchronous mode, not left either.
    bool active() const { return !finished && !left; }
    // Whether a push was applied before, and is only being replayed. Counts it if so.
    bool SkipsReplayed(bool ends_step);

    // The client that speaks for this rank now. 0 until one joins, and for Fluid's trainers.
    uint64_t client = 0;
    std::vector<uint64_t> earlier_clients;
    bool seen = false;
    bool present = false;  // Its client is connected.
    bool closed = false;   // Its client said goodbye.
    bool finished = false;
    bool left = false;
    Clock::time_point last_heard;
    std::optional<Clock::time_point> waiting_since;
    absl::Duration waited;
    absl::Duration held_up;  // How long others have waited for it alone.

    // What this rank has pushed, through all of its clients.
    TrainerImage work;
    // It has pushed nothing yet, and `work.steps` only says where the others stood when it came.
    bool newcomer = false;
    std::string previous_position;
    // The run that its current client has entered, or 0.
    uint64_t run = 0;
    bool stepped = false;  // It has ended a step in this run.
    bool repeats = false;  // An earlier client of this rank entered this run.
    bool awaited = false;  // It is in the restored checkpoint, and has not come back yet.
    // Work that it is pushing again, and that was applied here before.
    uint64_t replay_steps = 0;
    uint64_t replay_pushes = 0;
    int applying = 0;  // Its pushes that are being applied now.
  };

  Membership(int expected, StepRule& rule);

  // The caller's entry, once it has been let in. A client that is new for its rank shuts the
  // earlier one out, and sets `replaced`.
  absl::StatusOr<Trainer*> Admit(const Caller& caller, bool& replaced);
  // Its client is connected and alive. One that had left takes part in steps again.
  void Heard(Trainer& trainer);
  Trainer* FindClient(uint64_t client);

  void EndStep(Trainer& trainer, const std::string& position);
  // For a push that has applied by itself.
  void CountPush(Trainer& trainer, bool ends_step, const std::string& position) {
    ++trainer.work.open_pushes;
    if (ends_step) EndStep(trainer, position);
  }
  void Finish(Trainer& trainer);
  // Outside synchronous mode, steps go on without it until it comes back.
  void Leave(Trainer& trainer);

  // The steps that trainers have ended themselves, divided by the number of trainers expected.
  uint64_t mean_steps() const { return total_steps_ / std::max(1, expected_); }
  bool all_done() const { return finished_ > 0 && (!rule_.any_active() || OnlyAwaitedAreLeft()); }
  bool any_finished() const { return finished_ > 0; }
  // Whether a trainer is connected, or lost its connection less than `patience` ago. After a
  // restore, rank 0, which usually has the results to write, is awaited for `patience_for_first`.
  bool AnyPresent(absl::Duration patience, absl::Duration patience_for_first) const;
  // Whether some trainer is active, and all those that have not ended `step` are connected.
  bool CanEnd(uint64_t step) const;

  // The trainers after the last synchronous step that has applied, or in another mode as they are.
  JobImage Export() const;
  // Restores the step rule too. Who is connected stays as it is.
  void Restore(const JobImage& job);

  // For a backup: all of it, but for a synchronous step that has not applied.
  void ExportLive(v1::CopyState::Job& job) const;
  void ImportLive(const v1::CopyState::Job& job);
  // For a new primary: no trainer is connected, and each has the full time to do so.
  void AwaitAll();

  // "trainer 3 (last heard 58 s ago), trainer 4 (never connected)": the slowest active trainers, or
  // all active ones.
  std::string Name(bool slowest_only) const;
  void Report(v1::ServerStatus& status) const;

  std::map<int, Trainer>& trainers() { return trainers_; }

 private:
  Trainer& Entry(int rank);
  // Outside synchronous mode, has it start where the slowest of the others that are at work stands.
  void PlaceNewcomer(Trainer& newcomer);
  // How long all who wait now have been waiting, if that is for `trainer` alone.
  absl::Duration WaitedForAlone(const Trainer& trainer) const;
  bool OnlyAwaitedAreLeft() const;

  const int expected_;
  StepRule& rule_;
  std::map<int, Trainer> trainers_;
  uint64_t total_steps_ = 0;
  int finished_ = 0;
  // The job had ended at the restored checkpoint, and nobody has stepped since. More steps would
  // wait for every trainer, but ending again does not.
  bool restored_after_end_ = false;
};

}  // namespace sluice
