#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/thread/timer.h"
#include "server/call.h"

namespace sluice {

// Holds calls that wait for something, without a thread, until someone wakes their topic or their
// deadline passes. Thread-safe.
class WaitQueue {
 public:
  static constexpr size_t kMaxWaiting = 65536;
  // A client may park this many even in a full queue, so that no other client can stop its steps.
  static constexpr size_t kReservedPerClient = 16;

  // Looks again, and finishes or parks the call.
  using Resume = std::function<void(const CallPtr&)>;

  struct Waiter {
    CallPtr call;
    Resume resume;
    // The error at the call's deadline.
    std::function<absl::Status(const Call&)> explain;
    // If this comes before the call's deadline, the call is resumed then, and needs no `explain`.
    Deadline look_again = Deadline::max();
  };

  // Stop `timer` before destroying the queue.
  explicit WaitQueue(Timer& timer) : timer_(timer) {}

  // Call this under the lock that guards what the call waits for, so that no wake-up is lost. It
  // runs no callback. After an error the call is still the caller's to finish.
  absl::Status Park(std::string topic, Waiter waiter);

  // These run callbacks, so call them with no lock held.
  void Wake(const std::string& topic);
  // Wakes the calls that wait for a name. Every other topic starts with a line break.
  void WakeAllNames();
  // Fails the call if it waits now, and otherwise as soon as it tries to.
  void Cancel(Call& call);
  void Fail(const std::function<bool(const Call&)>& matches, const absl::Status& why);
  void Fail(const std::string& topic, const absl::Status& why);
  // Fails every waiting call, and every later Park.
  void Close(const absl::Status& why);

  size_t size() const;

 private:
  using Key = std::pair<std::string, uint64_t>;
  struct Entry {
    Waiter waiter;
    Timer::Id alarm;
  };
  using Entries = std::map<Key, Entry>;

  Waiter Remove(Entries::iterator entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<Waiter> Take(const std::string& topic);
  std::vector<Waiter> TakeIf(
      absl::FunctionRef<bool(const std::string& topic, const Call&)> matches);
  void Expire(const Key& key);

  Timer& timer_;

  mutable Mutex mutex_;
  Entries entries_ ABSL_GUARDED_BY(mutex_);
  // The entries by client, and then by call.
  std::map<uint64_t, std::set<std::pair<uint64_t, Key>>> clients_ ABSL_GUARDED_BY(mutex_);
  uint64_t parked_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
