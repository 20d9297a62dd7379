#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/call.h"
#include "server/image.h"
#include "sluice/server.h"

namespace sluice {

// Who trains, how far each has come, and who is holding up the others. Not thread-safe.
class Membership {
 public:
  static constexpr int kMaxTrainers = 65536;

  struct Trainer {
    // Takes part in steps: neither finished nor, outside synchronous mode, gone.
    bool active() const { return !finished && !left; }
    // Whether a push was applied before, and is only being replayed. Counts it if so.
    bool SkipsReplayed(bool ends_step);

    // The current incarnation. 0 until one joins, and for a trainer with no session.
    uint64_t client = 0;
    std::vector<uint64_t> earlier_clients;
    bool seen = false;
    bool present = false;  // Its client is connected.
    bool closed = false;   // Its client said goodbye.
    bool finished = false;
    bool left = false;
    Clock::time_point last_heard;
    // The job's step that it last ended. One that joins late starts at the others'.
    uint64_t steps = 0;
    std::optional<Clock::time_point> waiting_since;
    absl::Duration waited;
    absl::Duration held_up;  // How long others have waited for it alone.

    // What it has pushed itself, in all incarnations.
    TrainerImage work;
    std::string previous_position;
    // The run that this incarnation has entered, or 0.
    uint64_t run = 0;
    bool stepped = false;  // It has ended a step in this run.
    bool repeats = false;  // An earlier incarnation entered this run.
    bool awaited = false;  // It is in the restored checkpoint, and has not come back yet.
    // Work that it is pushing again, and that was applied here before.
    uint64_t replay_steps = 0;
    uint64_t replay_pushes = 0;
    int applying = 0;  // Its pushes that are being applied now.
  };

  explicit Membership(const ServerOptions& options);

  // The caller's entry, once it has been let in. A client that is new for its rank shuts the
  // earlier one out, and sets `replaced`.
  absl::StatusOr<Trainer*> Admit(const Caller& caller, bool& replaced);
  Trainer* FindClient(uint64_t client);

  void EndStep(Trainer& trainer, const std::string& position);
  void Finish(Trainer& trainer);
  // Outside synchronous mode, steps go on without it until it comes back.
  void Leave(Trainer& trainer);

  // The fewest steps that an active trainer has ended, or the most of any if none is active.
  uint64_t slowest() const { return active_at_.empty() ? fastest_ : active_at_.begin()->first; }
  uint64_t fastest() const { return fastest_; }
  // The steps that trainers have ended themselves, for each one expected.
  uint64_t mean_steps() const { return total_steps_ / std::max(1, expected_); }
  bool all_done() const { return finished_ > 0 && (active_at_.empty() || OnlyRestingLeft()); }
  bool any_finished() const { return finished_ > 0; }
  // Whether a trainer is connected, or lost its connection less than `patience` ago. After a
  // restore, rank 0, which usually has the results to write, is awaited for `patience_for_first`.
  bool AnyPresent(absl::Duration patience, absl::Duration patience_for_first) const;
  // Whether some trainer is active, and all those that have not ended `step` are connected.
  bool CanEnd(uint64_t step) const;

  // The trainers after the synchronous step `applied`, or in another mode as they are now.
  JobImage Export(uint64_t applied) const;
  // Keeps who is connected.
  void Restore(const JobImage& job);

  // "trainer 3 (last heard 58 s ago), trainer 4 (never connected)": the slowest active trainers, or
  // all active ones.
  std::string Name(bool slowest_only) const;
  void Report(v1::ServerStatus& status) const;

  std::map<int, Trainer>& trainers() { return trainers_; }

 private:
  // How long all who wait now have been waiting, if that is for `trainer` alone.
  absl::Duration WaitedForAlone(const Trainer& trainer) const;
  void Deactivate(const Trainer& trainer);
  bool OnlyRestingLeft() const;

  const Mode mode_;
  const int expected_;
  std::map<int, Trainer> trainers_;
  // How many active trainers have ended each number of steps.
  std::map<uint64_t, int> active_at_;
  uint64_t fastest_ = 0;
  uint64_t total_steps_ = 0;
  int finished_ = 0;
  // The job had ended at the restored checkpoint, and nobody has stepped since. More steps would
  // wait for every trainer, but ending again does not.
  bool resting_ = false;
};

}  // namespace sluice
