#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "client/call/client_state.h"

namespace sluice {

// The most that a push needs on one server.
struct PushCost {
  // Adds a gradient, as that server gets it.
  void Add(const v1::Placement& layout, const Variable& gradient);

  uint64_t bytes = 0;
  // The server may refuse it whatever room it has granted.
  bool may_be_refused = false;
};

// What the next pushes of a parameter that was just declared are expected to need on a server that
// has `elements` of it. A table has none.
uint64_t ExpectedPushBytes(uint64_t elements);

// Whether no server is of release 1.
bool CanHoldPushes(const internal::ClientState& client);

// Set once a push has failed and no server has taken any of it.
using PushRefusal = std::shared_ptr<std::atomic<bool>>;

// Sends a push so that all of its servers take it or none does, and calls `on_answers` if all did.
// Otherwise it ends `operation`, with an error that says whether the gradients were taken.
//
// A push that fits the room which its servers have granted takes one round trip. Any other is held
// by each server until all have reserved what it needs. `costs` are by server.
void SendPush(const OperationPtr& operation, std::vector<Exchange> exchanges,
              const std::vector<PushCost>& costs, PushRefusal refused,
              Operation::OnAnswers on_answers);

}  // namespace sluice
