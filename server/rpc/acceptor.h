#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/descriptor.h"
#include "core/endpoint.h"

namespace sluice {

// Listens on a server's port, and accepts connections on a thread of its own. gRPC's listener would
// stop for good at the first lack of descriptors, and would not tell which sockets it has.
class Acceptor {
 public:
  // Takes over a connected socket that does not block, or returns false to have it closed.
  // The socket's first bytes have come by then, unless it has been silent for a second.
  using Handler = std::function<bool(int listener, int socket)>;

  // Binds every address of the host that can be bound, and fails if there is none. 0.0.0.0 and [::]
  // each stand for all addresses of both families. The kernel ends a connection whose peer has
  // taken nothing of what it is sent for `send_timeout`.
  static absl::StatusOr<std::unique_ptr<Acceptor>> Listen(const HostPort& endpoint,
                                                          absl::Duration send_timeout);
  // Stops the thread, and frees the port.
  ~Acceptor();

  int port() const { return port_; }
  // Call it once.
  void Start(Handler handler);

 private:
  Acceptor() = default;

  void Run(const Handler& handler);

  std::vector<Descriptor> listeners_;
  int port_ = 0;
  Descriptor stop_;
  std::thread thread_;
};

}  // namespace sluice
