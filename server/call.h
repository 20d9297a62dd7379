#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "core/memory/memory_budget.h"
#include "core/thread/mutex.h"
#include "proto/sluice.pb.h"
#include "server/command.h"
#include "sluice/variable.h"
#include "transport/messages/operations.h"

namespace sluice {

// Who sends a request.
struct Caller {
  // 0 for a caller with no session, whose calls are not remembered and who sends no heartbeat.
  uint64_t client = 0;
  uint64_t epoch = 0;
  // -1 for a caller that is not a trainer.
  int rank = -1;
  bool read_only = false;
  // The server's position in the caller's list. A count of 0 makes no claim.
  int server_index = 0;
  int server_count = 0;
  // How long the client waits for a server that cannot serve it yet.
  absl::Duration patience = absl::InfiniteDuration();
  // The server itself, installing its config file.
  bool own = false;
  // A thread of the server blocks until the reply. Such a call is never queued for a worker,
  // because every worker might be blocked in the same way.
  bool blocking = false;
};

// The values stand beside the message, in host memory, and its own `values` field is unused.
struct Reply {
  absl::Status status;
  v1::Response response;
  std::vector<NamedVariable> values;
};

using ReplyCallback = std::function<void(Reply&&)>;

// A request on its way through the engine. Whoever holds it either hands it on or finishes it.
struct Call {
  // Both send the reply, and may start the client's next call, so hold no lock.
  void Finish() { done(std::move(reply)); }
  void Finish(absl::Status status) {
    if (!status.ok()) reply.values.clear();
    reply.status = std::move(status);
    Finish();
  }

  // Whether the call is a reader's, whose memory gives way to writers.
  bool only_reads() const { return !traits.writes && caller.rank < 0; }

  // Runs `task`, which is part of this call, on the thread that suits its work.
  template <typename Task>
  void RunOn(Workers& workers, Work work, Task task) const {
    auto run = [funds = MemoryBudget::Funds{.yields = only_reads()}, task = std::move(task)] {
      const MemoryBudget::Spending spending(funds);
      task();
    };
    if (caller.blocking) return run();
    workers.Run(work, [admitted = admission.lock(), run = std::move(run)] { run(); });
  }

  struct Original {
    v1::Request request;
    std::vector<NamedVariable> values;
  };

  Caller caller;
  // The client's number for the call.
  uint64_t id = 0;
  OperationTraits traits;
  Command command;
  // What the command was decoded from. Only a primary keeps it, and only of a `journaled` call.
  std::unique_ptr<Original> original;
  absl::Duration timeout;
  Deadline deadline;
  // See Request.room and Request.at_step.
  uint64_t room = 0;
  uint64_t at_step = 0;
  // A synchronous trainer's call belongs to one run of the job, and fails when that run ends.
  bool in_run = false;
  // No checkpoint is restored while this exists. A queued task of the call keeps it, and waiting in
  // the WaitQueue does not.
  std::weak_ptr<void> admission;
  // The client has given up, so the call must not wait any more. The WaitQueue's lock guards it.
  bool cancelled = false;
  // These keep the call's own size, and that of a large answer's head, charged to the budget.
  std::shared_ptr<void> memory;
  MemoryBudget::Lease reply_memory;
  Reply reply;
  ReplyCallback done;
};

using CallPtr = std::shared_ptr<Call>;

}  // namespace sluice
