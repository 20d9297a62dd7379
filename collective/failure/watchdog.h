#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "collective/socket.h"
#include "core/thread/mutex.h"

namespace sluice::collective {

class HeartbeatTransport;

// Makes sure that no call on a ring waits for ever. Each rank has one. Thread-safe.
//
// Its thread checks this rank's deadlines, and tells the failure detector how far the rank has
// come. Once the ring has failed, it interrupts the back ends. Until then it touches neither CUDA
// nor the sockets that carry data, so nothing that blocks those can block it. It needs no pserver
// either.
class Watchdog {
 public:
  static absl::StatusOr<std::unique_ptr<Watchdog>> Start(
      int rank, std::unique_ptr<HeartbeatTransport> heartbeats);
  ~Watchdog();

  // Starts a call, and returns its number. Every rank must give the same description for that
  // number. The failure detector hears of the call at once if `announce` is set, and otherwise only
  // if the call lasts until the next heartbeat.
  absl::StatusOr<uint64_t> Begin(std::string description, absl::Duration timeout,
                                 bool announce = false);
  // Waits until every rank has begun the unfinished `call`, all with the same description.
  absl::Status AwaitStarted(uint64_t call);
  // Returns whether every rank is already known to have begun `call`, which was announced.
  bool Agreed(uint64_t call) const;
  // Notes that this rank has finished `call` and those before it.
  void Finish(uint64_t call);
  absl::Status AwaitFinished(uint64_t call, Deadline deadline);

  // Reports an error of this rank to the failure detector, without waiting. `call` is 0 for an
  // error outside any call.
  void Report(uint64_t call, const absl::Status& error);
  // Reports the error, waits for the ring to fail, and returns the ring's error, which may name a
  // deeper cause.
  absl::Status Fail(uint64_t call, const absl::Status& error);

  // Runs `interrupt` when the ring fails, or now if it has.
  void OnFailure(std::function<void()> interrupt);

  // Says that no more calls follow, and waits for the others to finish those made. Closing a
  // socket earlier could discard data that a slower rank has yet to read.
  void Leave(Deadline deadline);

  absl::Status status() const;
  std::vector<int> lost_ranks() const;

 private:
  struct Call {
    uint64_t number;
    std::string description;
    absl::Duration timeout;
    Deadline deadline;
  };

  Watchdog(int rank, std::unique_ptr<HeartbeatTransport> heartbeats, Descriptor wake_fd);

  void Run();
  // Sends a heartbeat and takes in the ring's status. Returns false when the thread should end.
  bool Exchange();
  void Sleep();
  void WakeThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteLocalError(uint64_t call, const absl::Status& error)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckDeadlines() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int rank_;
  // Only the thread uses this.
  std::unique_ptr<HeartbeatTransport> heartbeats_;
  const Descriptor wake_fd_;  // An eventfd that wakes the thread.

  mutable Mutex mutex_;
  CondVar changed_;
  std::deque<Call> calls_ ABSL_GUARDED_BY(mutex_);  // Unfinished, oldest first.
  // The calls to announce in the next heartbeat.
  std::vector<Call> announcements_ ABSL_GUARDED_BY(mutex_);
  uint64_t started_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t awaits_started_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t awaits_finished_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t all_started_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t all_finished_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status local_error_ ABSL_GUARDED_BY(mutex_);
  uint64_t local_error_call_ ABSL_GUARDED_BY(mutex_) = 0;
  bool urgent_ ABSL_GUARDED_BY(mutex_) = true;
  bool leaving_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
  std::vector<int> lost_ranks_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> interrupts_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace sluice::collective
