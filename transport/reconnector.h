#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/thread/timer.h"
#include "transport/channel/handshake.h"
#include "transport/dialer.h"

namespace sluice {

class Link;

// Keeps a client's link to one server open. It dials, opens data channels on request, closes a link
// that has fallen silent, and after any break dials again with a growing delay. Each attempt has
// the next epoch. Thread-safe.
//
// Close it, then stop the timer and destroy the dialer, and only then destroy it. One that has an
// owner needs only to be closed.
class Reconnector {
 public:
  struct Options {
    // While it is empty, no attempt is made.
    std::string address;
    // How long the server may be out of reach before the listener hears that it is lost.
    absl::Duration timeout;
    // How many data channels a link gets.
    int channels = 1;
    // As in Hello.
    bool fits_chunks = false;
    ChannelOptions channel;
    // Heartbeats are due at least this often.
    absl::Duration heartbeat_period = absl::Seconds(1);
    // A link or an attempt that is silent for this long is given up, even before the server's
    // heartbeat timeout.
    absl::Duration patience = absl::InfiniteDuration();
  };

  class Listener {
   public:
    virtual ~Listener() = default;

    // These are called under the Reconnector's lock, so they come in order. They must not call the
    // Reconnector, or wait for a thread that does.

    // An attempt begins. `hello` has its epoch and chunk size, and the listener adds the rest.
    virtual void OnDialing(v1::Hello& hello) = 0;
    virtual void OnConnected(const std::shared_ptr<Link>& link, const v1::Welcome& welcome) = 0;
    virtual void OnDisconnected() = 0;
    // The server has turned this client away, and no more attempts follow.
    virtual void OnRefused(const absl::Status& why) = 0;
    // The server has been silent for Options::timeout. Repeats for as long as that lasts.
    virtual void OnLost(const absl::Status& why) = 0;
    // It is time to queue a heartbeat.
    virtual void OnHeartbeatDue() = 0;

    // These are called with no lock held.

    // Sends and reports what the calls above have queued.
    virtual void Flush() = 0;
    // As in Link::Handler, for the link of that epoch, which may have closed meanwhile.
    virtual std::shared_ptr<ReceiveBuffer> OnFrame(uint64_t epoch, v1::Frame& frame) = 0;
    virtual void OnSendFailed(uint64_t epoch, uint64_t message, const absl::Status& why) = 0;
  };

  Reconnector(Options options, Dialer& dialer, Timer& timer, Listener& listener)
      : options_(std::move(options)),
        dialer_(dialer),
        timer_(timer),
        listener_(listener),
        address_(options_.address) {}

  // Safe in the listener's calls too.
  std::string address() const;

  // Begins the first attempt. Its callbacks keep `owner` alive, which must own it and the listener.
  void Start(const std::shared_ptr<void>& owner = nullptr);
  // Leaves the server for the one at `address`. If that is the same, it only cuts a delay short.
  void Redirect(const std::string& address);
  // Waits until a link has been open, and gives the newest Welcome.
  absl::StatusOr<v1::Welcome> AwaitWelcome(Deadline deadline);

  // Opens the data channels of that epoch's link, unless that has been done or the link is gone.
  void OpenChannels(uint64_t epoch);

  // For a timeout's message: "server A (last heard 3 s ago)".
  std::string Describe() const;

  // Makes no more attempts and asks for no more heartbeats. An open link stays open.
  void StopDialing();
  // After StopDialing: gives the server until `deadline` to hang up, and then closes every lane.
  void Close(Deadline deadline);

 private:
  class LinkHandler;

  void Dial();
  void OnDialed(const std::shared_ptr<Lane>& lane, absl::StatusOr<v1::Welcome> welcome);
  void OnClosed(const absl::Status& why);
  void RedialLater(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CancelLanes() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Runs once for each heartbeat. `due` is when it was meant to.
  void CheckLiveness(Deadline due);
  absl::Duration Silence() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string DescribeLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Options options_;
  Dialer& dialer_;
  Timer& timer_;
  Listener& listener_;
  std::weak_ptr<void> owner_;

  // Taken after `mutex_`.
  mutable Mutex address_mutex_;
  std::string address_ ABSL_GUARDED_BY(address_mutex_);

  mutable Mutex mutex_;
  CondVar changed_;
  // This epoch's Hello, which its bulk lanes repeat.
  v1::Hello hello_ ABSL_GUARDED_BY(mutex_);
  // This epoch's lanes, with the control lane first.
  std::vector<std::weak_ptr<Lane>> lanes_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Link> link_ ABSL_GUARDED_BY(mutex_);
  std::optional<Clock::time_point> dialing_since_ ABSL_GUARDED_BY(mutex_);
  std::optional<v1::Welcome> welcome_ ABSL_GUARDED_BY(mutex_);
  Clock::time_point last_heard_ ABSL_GUARDED_BY(mutex_) = Clock::now();  // While there is no link.
  absl::Duration backoff_ ABSL_GUARDED_BY(mutex_);
  Timer::Id redial_ ABSL_GUARDED_BY(mutex_);
  absl::Status last_error_ ABSL_GUARDED_BY(mutex_);
  absl::Status stopped_ ABSL_GUARDED_BY(mutex_);  // Why no more attempts are made, if none are.
};

}  // namespace sluice
