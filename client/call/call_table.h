#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "client/call/exchange.h"
#include "core/thread/clock.h"
#include "transport/messages/operations.h"

namespace sluice {

class EarlyValues;
class Link;
class ReceiveBuffer;

// The calls to one server that have no answer yet. It queues them on the current link, within a
// window that bounds what the server must hold, and keeps them so that the next link can send them
// again. It only queues, and runs no callback. Not thread-safe: its ClientSession's lock guards it.
class CallTable {
 public:
  struct Call {
    uint64_t id = 0;
    v1::Frame head;
    OperationTraits traits;
    std::vector<Buffer> blobs;
    uint64_t bytes = 0;
    Clock::time_point began;
    Deadline deadline;
    // It fails once the server has lost what this client trained.
    bool training = false;
    // Once it is sent, the server holds training state of this client.
    bool leaves_state = false;
    decltype(Exchange::memory_for) memory_for;
    std::function<void()> on_early;
    std::function<void(Answer&&)> done;

    // These change only under the lock that guards the table.
    bool ever_sent = false;
    bool sent = false;     // On the current link.
    uint64_t message = 0;  // The link's number for its request, if that goes in chunks.
    std::shared_ptr<ReceiveBuffer> response_buffer;
    std::shared_ptr<EarlyValues> early;

    // Afterwards no answer that has begun writes to the call's destinations.
    void CloseBuffers();
  };
  using CallPtr = std::shared_ptr<Call>;
  using Failures = std::vector<std::pair<CallPtr, absl::Status>>;

  // Numbers the call. With a `refusal` it fails at once, and otherwise it waits for SendQueued
  // unless it is small and needs no order.
  uint64_t Add(const CallPtr& call, const absl::Status& refusal);
  // Queues on the link as many waiting calls as the window allows.
  void SendQueued();
  // Queues a heartbeat, which also tells the server of the calls that it may forget.
  void SendHeartbeat();

  // Sends a read again that the server has refused for now. Returns false, and does nothing, if the
  // read could then see a write that was ordered after it.
  bool Repeat(const CallPtr& call);

  // Whether a call that has not ended pulls parameters.
  bool AnyPulls() const;

  // Both give null for a call that has ended.
  CallPtr Find(uint64_t id) const;
  // Afterwards nothing writes to the call's destinations, and a request that is still on its way in
  // chunks will not apply.
  CallPtr Remove(uint64_t id);

  // Removes each call for which `verdict` gives an error, and keeps it for TakeFailures.
  void FailEach(const std::function<absl::Status(const Call&)>& verdict);
  void FailWhere(const std::function<bool(const Call&)>& matches, const absl::Status& why);
  Failures TakeFailures() { return std::exchange(failures_, {}); }

  // Names the calls that the next link will send. The server forgets all others.
  void ListUnfinished(v1::Hello& hello);
  void Attach(std::shared_ptr<Link> link) { link_ = std::move(link); }
  // The link has closed, so every call waits to be sent again.
  void Detach();

  // Null between Detach and Attach.
  const std::shared_ptr<Link>& link() const { return link_; }
  // Whether no call awaits an answer on the current link.
  bool idle() const { return sent_calls_ == 0; }
  // Whether a request has gone in chunks on the current link.
  bool sent_chunks() const { return sent_chunks_; }
  // Whether a call that `leaves_state` has ever been sent.
  bool trained() const { return trained_; }

 private:
  void Send(const CallPtr& call);
  void Withdraw(Call& call);

  std::shared_ptr<Link> link_;
  uint64_t last_call_ = 0;
  uint64_t last_ordered_write_ = 0;
  std::map<uint64_t, CallPtr> calls_;
  std::deque<uint64_t> queued_;  // Not yet sent on this link.
  size_t sent_calls_ = 0;
  uint64_t sent_bytes_ = 0;
  bool sent_chunks_ = false;
  bool trained_ = false;
  std::vector<uint64_t> forget_;  // Have ended, and the server has not been told.
  Failures failures_;
};

}  // namespace sluice
