#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "core/thread/mutex.h"
#include "core/thread/timer.h"
#include "proto/rendezvous.pb.h"

namespace sluice {

// Where the ranks of a ring meet. Thread-safe.
//
// A meeting is found by job, ring and generation until its last rank joins, and from then on only
// by its ranks' tickets. So the next attempt under that name starts afresh, and cannot read this
// one's id. A meeting ends when its clients are gone, or soon after their deadlines.
class Rendezvous {
 public:
  using Done = std::function<void(absl::StatusOr<v1::MeetResponse>)>;

  // `timer` must outlive this.
  explicit Rendezvous(Timer& timer);
  ~Rendezvous();

  // `client` identifies the calling Client. Sending a request again is harmless. Holds no thread:
  // `done` runs exactly once, by `deadline`, and under no lock.
  void Meet(const v1::MeetRequest& request, uint64_t client, Deadline deadline, Done done);

  // The client has closed, or has been gone or silent for too long.
  void ClientLost(uint64_t client);

  // Fails the requests that wait, and all later ones.
  void Shutdown(const absl::Status& why);

 private:
  class State;

  std::shared_ptr<State> state_;
};

}  // namespace sluice
