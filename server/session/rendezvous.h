#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "core/thread/mutex.h"
#include "core/thread/timer.h"
#include "proto/rendezvous.pb.h"

namespace sluice {

// The server's side of the rendezvous, where the ranks of a ring find one another. Thread-safe.
//
// A meeting is one attempt to form a ring, and a ticket is the random number that marks one rank's
// requests in it. Until its last rank joins, a meeting is found by job, ring and generation, and
// from then on only by its ranks' tickets. So the next attempt under that name starts afresh, and
// cannot read this one's NCCL id. A meeting ends when its clients are gone, or soon after their
// deadlines.
class Rendezvous {
 public:
  using Done = std::function<void(absl::StatusOr<v1::MeetResponse>)>;

  // `timer` must outlive this.
  explicit Rendezvous(Timer& timer);
  ~Rendezvous();

  // `client` identifies the calling Client. Sending a request again is harmless. Holds no thread:
  // `done` runs exactly once, by `deadline`, and under no lock.
  void Meet(const v1::MeetRequest& request, uint64_t client, Deadline deadline, Done done);

  // Removes the ranks of a client that has closed, or has been gone or silent for too long.
  void ClientLost(uint64_t client);

  // Fails the requests that wait, and all later ones.
  void Shutdown(const absl::Status& why);

 private:
  class State;

  std::shared_ptr<State> state_;
};

}  // namespace sluice
