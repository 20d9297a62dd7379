#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/call.h"

namespace sluice {

// Each client's calls, from their first frame until the client has seen the answer. This is what
// makes a call that is sent twice apply once, and ordered calls run in order. Its memory is bounded
// by what the clients have in flight. Thread-safe.
class SessionTable {
 public:
  static constexpr size_t kMaxCallsPerClient = 65536;

  struct Hooks {
    std::function<void(const CallPtr&)> start;
    // The client no longer wants a call that has started.
    std::function<void(Call&)> cancel;
  };

  // What a sweep found. A client is listed once each time it becomes so.
  struct Losses {
    // Disconnected for a moment, or silent for the timeout.
    std::vector<uint64_t> lost;
    // Closed, or else silent for the timeout, which the second member says.
    std::vector<std::pair<uint64_t, bool>> left;
    // Closed, or gone for so long that its record was dropped.
    std::vector<uint64_t> forgotten;
  };

  struct Usage {
    size_t clients = 0;
    size_t calls = 0;
  };

  SessionTable(Hooks hooks, MemoryBudget budget)
      : hooks_(std::move(hooks)), budget_(std::move(budget)) {}
  ~SessionTable();

  // Begins a connection, shutting out the client's earlier ones, and forgets its calls other than
  // `unfinished`. Returns the epoch with which its record began.
  absl::StatusOr<uint64_t> Connect(const Caller& caller, const std::set<uint64_t>& unfinished);
  // For a new primary: the client was the old one's, and is about to connect.
  void Expect(uint64_t client);
  void Heard(const Caller& caller);
  void Disconnect(const Caller& caller, bool for_good);

  // Takes note of a request's head. The reply to a write is kept for a repeat. Returns whether
  // Deliver must follow; if not, `done` gets the first attempt's reply, or a refusal. `memory` is
  // kept for as long as the call or its reply is.
  bool Announce(const Caller& caller, const v1::Request& request, ReplyCallback done,
                std::shared_ptr<void> memory);
  // Starts the call when its turn comes.
  void Deliver(const CallPtr& call);
  void Forget(const Caller& caller, std::span<const uint64_t> calls);

  // Refuses calls that it has not seen before.
  void Close(const absl::Status& why);

  Losses Sweep(absl::Duration heartbeat_timeout);
  Usage usage() const;

 private:
  struct Entry {
    enum class State { kAnnounced, kQueued, kRunning, kDone };

    State state = State::kAnnounced;
    bool remember = false;
    ReplyCallback done;  // Empty once the client has lost interest.
    CallPtr call;        // While it is queued or running.
    std::unique_ptr<Reply> reply;
    std::shared_ptr<void> memory;
  };

  struct Record {
    uint64_t first_epoch = 0;
    uint64_t epoch = 0;
    bool connected = false;
    bool closed = false;
    bool has_written = false;
    bool reported_lost = false;
    bool reported_left = false;
    Clock::time_point last_heard;
    std::map<uint64_t, Entry> calls;
    std::set<uint64_t> ordered;  // The unfinished ordered calls.
  };

  // Work that was decided under the lock, to do after it.
  struct Actions {
    CallPtr start;
    std::vector<CallPtr> cancel;
  };

  // Null if the client is unknown, or has connected again since.
  Record* Current(const Caller& caller) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  static void Drop(Record& record, uint64_t call, Actions& actions);
  static void DropAllBut(Record& record, const std::set<uint64_t>& kept, Actions& actions);
  // A reader sends its reads again on its next link, so they need not hold memory meanwhile.
  static void DropReads(Record& record, const Caller& caller, Actions& actions);
  static CallPtr TakeNextOrdered(Record& record);
  void Perform(Actions actions);
  void Complete(const Call& finished, Reply&& reply);

  const Hooks hooks_;
  const MemoryBudget budget_;

  mutable Mutex mutex_;
  absl::flat_hash_map<uint64_t, Record> records_ ABSL_GUARDED_BY(mutex_);
  absl::Status closed_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
