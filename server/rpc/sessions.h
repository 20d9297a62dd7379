#pragma once

#include <map>
#include <memory>

#include "server/engine.h"
#include "server/rpc/access.h"
#include "server/rpc/listener.h"
#include "server/rpc/trace_relay.h"
#include "transport/link.h"

namespace sluice {

// sluice.v1: groups streams into one link for each client, and passes requests and replies between
// the links and the engine. Thread-safe.
class Sessions {
 public:
  explicit Sessions(Engine& engine) : engine_(engine), traces_(engine.telemetry().trace()) {}

  void Accept(const std::shared_ptr<ServerLane>& lane, Access access);

  // Closes the links that have been silent for the heartbeat timeout.
  void CloseSilent();
  // Asks clients to hang up once their calls are done, waits for that, and closes what is left.
  void Drain(Deadline deadline);

 private:
  class Session;

  struct Open {
    Caller caller;
    size_t chunk_bytes = 0;
    std::shared_ptr<Link> link;
    std::string address;
  };

  absl::Status Greet(const std::shared_ptr<ServerLane>& lane, Access access);
  absl::Status Begin(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                     const v1::Hello& hello);
  absl::Status AddBulkLane(const std::shared_ptr<ServerLane>& lane, const Caller& caller,
                           const v1::Hello& hello);
  void Remove(const Caller& caller);
  std::vector<std::shared_ptr<Link>> Links(uint64_t except_client = 0);
  Reply Trace(const Caller& caller, const v1::Trace& request);
  void AddAddresses(v1::ServerStatus& status);

  Engine& engine_;
  TraceRelay traces_;
  std::atomic<uint64_t> last_client_ = 0;

  Mutex mutex_;
  CondVar closed_;
  std::map<uint64_t, Open> open_ ABSL_GUARDED_BY(mutex_);  // By client.
};

}  // namespace sluice
