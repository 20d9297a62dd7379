#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/thread/mutex.h"
#include "proto/sluice.pb.h"
#include "sluice/variable.h"

namespace sluice {

// Who asks.
struct Caller {
  // 0 for a caller with no session, whose calls are not remembered and who sends no heartbeat.
  uint64_t client = 0;
  uint64_t epoch = 0;
  // -1 for a caller that is not a trainer.
  int rank = -1;
  bool read_only = false;
  // Where the caller believes this server stands. A count of 0 makes no claim.
  int server_index = 0;
  int server_count = 0;
  // The server itself, installing its config.
  bool own = false;
  // A trainer's request that belongs to one run of the job, and ends with it.
  bool in_run = false;
};

// The values stand beside the message, in host memory, and its own `values` field is unused.
struct Reply {
  absl::Status status;
  v1::Response response;
  std::vector<NamedVariable> values;
};

using ReplyCallback = std::function<void(Reply)>;

// A request on its way through the engine. Whoever holds it either hands it on or finishes it.
struct Call {
  // Neither may run under a lock.
  void Finish() { done(std::move(reply)); }
  void Finish(absl::Status status) {
    if (!status.ok()) reply.values.clear();
    reply.status = std::move(status);
    Finish();
  }

  Caller caller;
  v1::Request request;
  std::vector<NamedVariable> values;
  absl::Duration timeout;
  Deadline deadline;
  Reply reply;
  ReplyCallback done;
};

using CallPtr = std::shared_ptr<Call>;

}  // namespace sluice
