#pragma once

#include <grpcpp/support/byte_buffer.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/engine.h"

namespace sluice {

// sendrecv.SendRecvService, as an adapter on the engine. Thread-safe.
class FluidService {
 public:
  using Done = std::function<void(absl::StatusOr<grpc::ByteBuffer> reply)>;

  // The names of the service's methods, such as "SendVariable". All are unary.
  static std::vector<std::string> Methods();

  // Whether the method changes nothing, so that a read-only token may call it.
  static bool OnlyReads(const std::string& method);

  // Call the engine's StopThreads before destroying the service.
  explicit FluidService(Engine& engine);
  ~FluidService();

  // `caller` has passed authentication, and says whether it may only read. Does not block. `done`
  // runs once, on any thread, and a call that waits ends by `deadline`.
  void Handle(const std::string& method, const grpc::ByteBuffer& request, const Caller& caller,
              Deadline deadline, Done done);

  // Fails the calls that wait here. The engine drains next.
  void Drain();

 private:
  class Handlers;

  void Serve(const std::string& method, const grpc::ByteBuffer& request, const Caller& caller,
             Deadline deadline, Done done);

  Workers& workers_;
  std::unique_ptr<Handlers> handlers_;
};

}  // namespace sluice
