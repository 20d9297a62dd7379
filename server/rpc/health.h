#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/thread/mutex.h"
#include "server/rpc/listener.h"

namespace sluice {

// grpc.health.v1.Health. gRPC's own is switched on for the whole process, and brings threads that
// compete with ours for the sockets. It needs no token, since probes have none. Thread-safe.
class Health {
 public:
  static constexpr char kService[] = "grpc.health.v1.Health";

  // The names that are healthy, besides "", whenever `ready` says so.
  Health(std::vector<std::string> services, std::function<bool()> ready)
      : services_(std::move(services)), ready_(std::move(ready)) {}

  void Accept(const std::string& method, const std::shared_ptr<GrpcServerLane>& lane);
  // Answers NOT_SERVING from now on, and ends the watches with that.
  void Drain();

 private:
  void Answer(bool watch, const std::shared_ptr<GrpcServerLane>& lane);

  const std::vector<std::string> services_;
  const std::function<bool()> ready_;

  Mutex mutex_;
  bool serving_ ABSL_GUARDED_BY(mutex_) = true;
  std::deque<std::shared_ptr<GrpcServerLane>> watchers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
