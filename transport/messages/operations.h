#pragma once

#include <string_view>

#include "proto/sluice.pb.h"

namespace sluice {

// A smaller gradient gains nothing by an early answer.
inline constexpr size_t kLeastStreamedBytes = size_t{1} << 17;

// All that clients and servers must know of an operation in order to route, admit and repeat it,
// without knowing what it does. A new operation gets its line in TraitsOf, and no other code lists
// operations for these purposes.
struct OperationTraits {
  // What a client's list of servers has to do with the operation.
  enum class ServerList {
    // A tool may send it to some of a job's servers.
    kAny,
    // The client must list all of the job's servers, in the job's order.
    kWhole,
    // As kWhole, and the first such request tells a server its index.
    kDefines,
    // As kDefines if the client lists several servers, since only then the data is spread.
    kSpreads,
  };

  // It can change the server's state. So a read-only token cannot send it, and the server keeps its
  // reply, to answer a repeat without applying it again.
  bool writes = false;
  // It changes nothing that a client can read, but a read-only token cannot send it either.
  bool needs_full_access = false;
  // The client may send it again even to a server that has forgotten the first attempt.
  bool repeatable = false;
  // It belongs to training. A plain store refuses it, and so does a client whose server has lost
  // the job.
  bool trains = false;
  // While it waits on the server, it fails as soon as the job does.
  bool ends_with_job = false;
  // A server without a checkpoint folder refuses it.
  bool needs_checkpoints = false;
  // It is served even while a checkpoint is being restored, since it touches nothing in one.
  bool stateless = false;
  // It leads a trainer into a run, so unlike the trainer's other calls it belongs to none.
  bool crosses_runs = false;
  // Clients make it in tight loops, for which one network thread is faster than several.
  bool frequent = false;
  // Backups get the request itself, and serve it as their primary did.
  bool journaled = false;
  ServerList server_list = ServerList::kAny;
  // What a server must list in Welcome.capabilities before a client sends it the operation. Empty
  // for all that release 1 can do.
  std::string_view capability;
};

OperationTraits TraitsOf(const v1::Request& request);

}  // namespace sluice
