#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>

#include "core/thread/timer.h"
#include "server/replication/answer_gate.h"
#include "server/session/rendezvous.h"
#include "server/session/session_table.h"
#include "server/store/store.h"
#include "server/training/edit_service.h"
#include "server/training/job_monitor.h"
#include "server/training/push_reserver.h"

namespace sluice {

// Welcomes an engine's clients and listens for their heartbeats. When one leaves or falls silent,
// it tells each part of the engine that holds something for that client. Thread-safe.
class ClientTracker {
 public:
  struct Parts {
    const ServerOptions& options;
    // Welcome.instance.
    uint64_t instance = 0;
    const std::atomic<bool>& draining;
    const SettledIndex& index;
    Timer& timer;
    Workers& workers;
    Journal& journal;
    AnswerGate& gate;
    SessionTable& sessions;
    Store& store;
    JobMonitor& monitor;
    PushReserver& reserver;
    EditService& edits;
    Rendezvous& rendezvous;
    // The id of the server's checkpoint folder, or 0 without one.
    std::function<uint64_t()> checkpoint_folder;
  };

  explicit ClientTracker(Parts parts) : engine_(std::move(parts)) {}

  // Looks for lost clients from now on, until the timer stops.
  void StartSweeping() { Sweep(Clock::now()); }

  absl::StatusOr<v1::Welcome> Connect(const Caller& caller, const v1::Hello& hello);
  void Heard(const Caller& caller);
  // Whether the echo of a heartbeat should ask the client for a Review.
  bool WantsReview(const Caller& caller);
  // The client has seen the answers to these calls, or no longer wants them.
  void Forget(const Caller& caller, std::span<const uint64_t> calls);
  // A trainer that is `returning` closes its client, but does not leave the job.
  void Disconnect(const Caller& caller, bool for_good, bool returning = false);

 private:
  absl::Status ExplainRestart(const v1::Hello& hello) const;
  void Sweep(Deadline due);
  void FindLostClients(Deadline due);
  void Release(const SessionTable::Losses& losses);

  const Parts engine_;
};

}  // namespace sluice
