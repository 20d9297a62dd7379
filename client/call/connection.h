#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "client/call/exchange.h"
#include "client/call/trace.h"
#include "core/thread/timer.h"
#include "sluice/client.h"
#include "transport/dialer.h"

namespace sluice {

class Inbox;
class Link;

// A client's calls to one server. It keeps a link open, sends heartbeats, and after a break sends
// the unanswered calls again. Thread-safe. Callbacks run with no lock held.
//
// Close it, then stop the timer and destroy the dialer, and only then destroy it.
class Connection {
 public:
  using Done = std::function<void(Answer)>;

  Connection(const ClientOptions& options, uint64_t client, int index, Dialer& dialer, Timer& timer,
             ClientTrace& trace);

  const std::string& address() const { return options_.servers[index_]; }

  absl::StatusOr<v1::Welcome> AwaitWelcome(Deadline deadline);

  // These two run no callback, so a caller may hold its lock, and calls Flush after releasing it.

  // Ordered calls reach the server in the order queued. `done` runs once unless the call is
  // cancelled. The deadline is only passed on to the server.
  uint64_t Queue(Exchange exchange, Deadline deadline, Done done);
  // Afterwards the call's destinations are left alone, and no change to its values can be applied.
  void Cancel(uint64_t call);

  // Writes what is queued, and reports the calls that have failed.
  void Flush();

  // Changes when the server restarts.
  uint64_t instance() const;

  // For a timeout's message: "server A (last heard 3 s ago)".
  std::string Describe() const;

  // Tells the server that this client is gone, or is `returning` as a new one.
  void SayGoodbye(bool returning);
  // Waits until the server has heard that, and disconnects.
  void Close(Deadline deadline);

 private:
  class Handler;
  struct Outstanding;
  using OutstandingPtr = std::shared_ptr<Outstanding>;

  // connection.cc: keeping a link.
  v1::Hello NewHello() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Dial();
  void OnDialed(const std::shared_ptr<Lane>& lane, absl::StatusOr<v1::Welcome> welcome);
  void OnWelcome(const v1::Welcome& welcome) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RedialLater(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OpenBulkLanes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnClosed(const absl::Status& why);
  void Tick(Deadline due);
  absl::Duration Silence() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string DescribeLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // connection_calls.cc: calls over it.
  void Send(const OutstandingPtr& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendQueued() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  OutstandingPtr Remove(uint64_t id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void FailWhere(const std::function<bool(const Outstanding&)>& matches, const absl::Status& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendHeartbeat() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Inbox> OnResponse(uint64_t epoch, v1::Response response, bool chunked);
  void Complete(uint64_t epoch, uint64_t id, Answer answer);
  void SendSpans(v1::Frame frame);
  void RecordSpan(Clock::time_point began, std::string name, uint64_t bytes);

  const ClientOptions& options_;
  const uint64_t client_;
  const int index_;
  Dialer& dialer_;
  Timer& timer_;
  ClientTrace& trace_;

  mutable Mutex mutex_;
  CondVar changed_;
  uint64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;
  std::shared_ptr<Link> link_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Lane>> dialed_ ABSL_GUARDED_BY(mutex_);  // The lanes of this epoch.
  std::optional<Clock::time_point> dialing_since_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Welcome> welcome_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_heard_ ABSL_GUARDED_BY(mutex_) = Clock::now();  // While there is no link.
  absl::Duration backoff_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_error_ ABSL_GUARDED_BY(mutex_);
  // Fails every call: the server turned this client away, or the client closed.
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  // Fails training calls: the server lost what this client had trained.
  absl::Status reset_ ABSL_GUARDED_BY(mutex_);
  bool trained_ ABSL_GUARDED_BY(mutex_) = false;
  bool server_stopping_ ABSL_GUARDED_BY(mutex_) = false;

  uint64_t last_call_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<uint64_t, OutstandingPtr> calls_ ABSL_GUARDED_BY(mutex_);
  std::deque<uint64_t> queued_ ABSL_GUARDED_BY(mutex_);  // Not yet sent on this link.
  size_t sent_calls_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t sent_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::vector<uint64_t> forget_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::pair<OutstandingPtr, absl::Status>> failures_ ABSL_GUARDED_BY(mutex_);
};

struct Connection::Outstanding {
  uint64_t id = 0;
  v1::Frame head;
  std::vector<Buffer> blobs;
  uint64_t bytes = 0;
  Clock::time_point began;
  Deadline deadline;
  bool training = false;
  decltype(Exchange::memory_for) memory_for;
  Done done;

  // Guarded by the connection's mutex.
  bool ever_sent = false;
  bool sent = false;     // On the current link.
  uint64_t message = 0;  // The link's number for its upload.
  std::shared_ptr<Inbox> inbox;
};

}  // namespace sluice
