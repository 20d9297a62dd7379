#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/memory/resident_memory.h"
#include "core/thread/timer.h"
#include "server/rpc/connection.h"
#include "server/rpc/evictor.h"

namespace sluice {

// A server's connections by their peers. On a thread of its own it measures what gRPC holds for
// each, and cuts connections when that takes the server past its limit. Thread-safe.
class ConnectionTable {
 public:
  ConnectionTable(MemoryBudget budget, Evictor& evictor);

  // Call it before gRPC gets the socket. Returns false for a socket that must be closed instead,
  // because it is broken or an open connection has the same peer.
  bool Add(int socket);
  // `peer` is as a lane gives it. For a connection that has ended, this returns a stand-in.
  std::shared_ptr<Connection> Find(std::string peer);

 private:
  using Connections = std::vector<std::shared_ptr<Connection>>;

  void Watch();
  // Forgets the connections that have ended, and returns the others, most incoming bytes first.
  Connections MeasureAll();
  void Relieve(const Connections& connections);

  const MemoryBudget budget_;
  Evictor& evictor_;

  Mutex mutex_;
  std::map<std::string, std::shared_ptr<Connection>> by_peer_ ABSL_GUARDED_BY(mutex_);

  // Only the timer's thread uses these.
  const ResidentMemory resident_;
  uint64_t least_resident_bytes_ = 0;  // Since the last measurement.
  Clock::time_point measured_;

  Timer timer_;
};

}  // namespace sluice
