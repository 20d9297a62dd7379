#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "client/call/call_table.h"
#include "client/call/trace.h"
#include "sluice/client.h"
#include "transport/messages/version.h"
#include "transport/reconnector.h"

namespace sluice {

// A client's calls to one server, over however many links it takes. After a break it sends the
// unanswered calls again, or fails those that a server which has forgotten this client might apply
// twice. Thread-safe. Callbacks run with no lock held.
//
// Locks are taken in this order: an Operation's, the Reconnector's, the session's, the Link's.
//
// Close it, then stop the timer and destroy the dialer, and only then destroy it.
class ClientSession final : private Reconnector::Listener {
 public:
  using Done = std::function<void(Answer&&)>;

  struct Peer {
    std::string address;
    int index = 0;
    int count = 1;
    // It is a partition of a cluster, whose address may change.
    bool is_partition = false;
  };

  // Begins to connect. `on_review` runs when the server asks for a Review.
  ClientSession(const ClientOptions& options, Peer peer, Dialer& dialer, Timer& timer,
                ClientTrace& trace, std::function<void()> on_review = nullptr);

  std::string address() const { return reconnector_.address(); }
  // The partition's primary is there now, and gets the calls that have no answer.
  void Redirect(const std::string& address) { reconnector_.Redirect(address); }

  absl::StatusOr<v1::Welcome> AwaitWelcome(Deadline deadline) {
    return reconnector_.AwaitWelcome(deadline);
  }

  // Fails if the request needs a capability that the server did not list in its newest Welcome.
  absl::Status CheckCapability(const v1::Request& request, const OperationTraits& traits) const;

  // These two run no callback, so a caller may hold its lock, and calls Flush after releasing it.

  // Ordered calls reach the server in the order queued. `done` runs once unless the call is
  // cancelled. The deadline is only passed on to the server.
  uint64_t Queue(Exchange exchange, const OperationTraits& traits, Deadline deadline, Done done);
  // Afterwards the call's destinations are left alone, and no change to its values can be applied.
  void Cancel(uint64_t call);

  // Writes what is queued, and reports the calls that have failed.
  void Flush() override;

  // Whether there is a link, on which the server has echoed the last few heartbeats.
  bool IsInTouch() const;
  // Changes when the server restarts.
  uint64_t instance() const;

  // For a timeout's message: "server A (last heard 3 s ago)".
  std::string Describe() const { return reconnector_.Describe(); }

  // Tells the server that this client is gone, or is `returning` as a new one.
  void SayGoodbye(bool returning);
  // Waits until the server has heard that, and disconnects.
  void Close(Deadline deadline) { reconnector_.Close(deadline); }

 private:
  using Call = CallTable::Call;

  void OnDialing(v1::Hello& hello) override;
  void OnConnected(const std::shared_ptr<Link>& link, const v1::Welcome& welcome) override;
  void OnDisconnected() override;
  void OnRefused(const absl::Status& why) override;
  void OnLost(const absl::Status& why) override;
  void OnHeartbeatDue() override;
  std::shared_ptr<ReceiveBuffer> OnFrame(uint64_t epoch, v1::Frame& frame) override;
  void OnSendFailed(uint64_t epoch, uint64_t message, const absl::Status& why) override;

  bool WasForgotten(const v1::Welcome& welcome) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Whether the client has been silent for so long that a server may have dropped its record.
  bool WasLongAway() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // `welcome` comes from a server that has no record of this client's earlier calls.
  void OnForgotten(const v1::Welcome& welcome, const v1::Welcome& previous)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckCapabilityLocked(const v1::Request& request,
                                     const OperationTraits& traits) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<ReceiveBuffer> OnResponse(uint64_t epoch, v1::Response&& response, bool chunked);
  // Returns whether the call is on its way again.
  bool Repeat(uint64_t epoch, uint64_t id);
  // Both give null if the call has failed or ended instead.
  std::shared_ptr<ReceiveBuffer> ReceiveEarly(uint64_t epoch, const CallTable::CallPtr& call,
                                              v1::Response head);
  // `early` is null unless the answer confirms an early one.
  std::shared_ptr<ReceiveBuffer> ReceiveLast(uint64_t epoch, const CallTable::CallPtr& call,
                                             v1::Response&& head,
                                             const std::shared_ptr<EarlyValues>& early);
  bool IsOpen(uint64_t epoch, uint64_t call) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Complete(uint64_t epoch, uint64_t id, Answer&& answer);
  // Sends a frame that belongs to no call, if there is a link.
  void SendFrame(v1::Frame frame);
  void RecordSpan(Clock::time_point began, std::string name, uint64_t bytes);

  const ClientOptions& options_;
  const uint64_t client_id_;
  const Peer peer_;
  SocketThreads& sockets_;
  ClientTrace& trace_;
  const std::function<void()> on_review_;
  Reconnector reconnector_;

  mutable Mutex mutex_;
  CallTable calls_ ABSL_GUARDED_BY(mutex_);
  // Of the newest link, or attempt at one. What older links still deliver is ignored.
  uint64_t epoch_ ABSL_GUARDED_BY(mutex_) = 0;
  // Of the link that brought `welcome_`.
  uint64_t welcomed_epoch_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<v1::Welcome> welcome_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point in_touch_at_ ABSL_GUARDED_BY(mutex_);
  Version server_version_ ABSL_GUARDED_BY(mutex_);
  // Fails every call: the server turned this client away, or the client closed.
  absl::Status refusal_ ABSL_GUARDED_BY(mutex_);
  // Fails training calls: the server lost what this client had trained.
  absl::Status training_lost_ ABSL_GUARDED_BY(mutex_);
  // These two are about the current link.
  bool channels_requested_ ABSL_GUARDED_BY(mutex_) = false;
  bool server_stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace sluice
