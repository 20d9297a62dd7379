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

// Ends every wait in a ring. Thread-safe.
//
// Its thread keeps this rank's deadlines and tells the judge how far the rank has come. Once there
// is a verdict, it interrupts the back ends. Until then it touches neither CUDA nor the data's
// sockets, so nothing that blocks them can block it. It needs no server either.
class Watchdog {
 public:
  static absl::StatusOr<std::unique_ptr<Watchdog>> Start(
      int rank, std::unique_ptr<HeartbeatTransport> heartbeats);
  ~Watchdog();

  // Returns the call's number. Every rank must give the same description for that number. The judge
  // hears of a call at once if `announce` is set, and otherwise only if it lasts until a heartbeat.
  absl::StatusOr<uint64_t> Begin(std::string description, absl::Duration timeout,
                                 bool announce = false);
  // Waits until every rank has begun the unfinished `call`, with one description.
  absl::Status AwaitStarted(uint64_t call);
  // Whether that is already known of the announced `call`.
  bool Agreed(uint64_t call) const;
  // This rank has finished `call` and those before it.
  void Finish(uint64_t call);
  absl::Status AwaitFinished(uint64_t call, Deadline deadline);

  // Reports what went wrong here, in `call` or in none (0), without waiting.
  void Report(uint64_t call, const absl::Status& error);
  // Reports, and returns the ring's error, which may name a deeper cause.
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
  // Returns whether the thread goes on.
  bool Exchange();
  void Sleep();
  void WakeThread() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteLocalError(uint64_t call, const absl::Status& error)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckDeadlines() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int rank_;
  std::unique_ptr<HeartbeatTransport> heartbeats_;  // The thread's.
  const Descriptor wake_fd_;                        // An eventfd that wakes the thread.

  mutable Mutex mutex_;
  CondVar changed_;
  std::deque<Call> calls_ ABSL_GUARDED_BY(mutex_);           // Unfinished, oldest first.
  std::vector<Call> announcements_ ABSL_GUARDED_BY(mutex_);  // For the next pulse.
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
