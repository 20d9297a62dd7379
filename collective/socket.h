#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "core/descriptor.h"

namespace sluice::collective {

// One of this host's numeric addresses, and the interface that has it.
struct LocalAddress {
  std::string address;
  std::string interface;
};

// Returns the address from which this host reaches `host`. No packet is sent.
absl::StatusOr<LocalAddress> AddressToward(const std::string& host);
// Returns the address that `name` stands for. It is an interface, or one of this host's addresses
// or names.
absl::StatusOr<LocalAddress> AddressNamed(const std::string& name);

// Returns where to listen so that other hosts can connect to `endpoint`, which is HOST:PORT on this
// host. That is the endpoint itself, unless HOST is a name that only this host takes for loopback,
// as Debian does with its own name. Then it is PORT on every interface.
std::string ListenAddressFor(const std::string& endpoint);

// All sockets below are non-blocking.

struct ListeningSocket {
  Descriptor socket;
  int port = 0;
};

absl::StatusOr<ListeningSocket> ListenOnFreePort(const std::string& address);

// A TCP connection that carries small messages, each preceded by its size.
class MessageSocket {
 public:
  explicit MessageSocket(Descriptor socket);

  // Starts to connect, and does not wait. If connecting fails, Receive later reports a closed
  // socket.
  static absl::StatusOr<MessageSocket> Dial(const std::string& address, int port);

  int fd() const { return socket_.get(); }
  bool has_backlog() const { return !outgoing_.empty(); }

  // Sends what the kernel takes now, and keeps the rest for Flush. Errors are left for Receive to
  // report, so that the peer's last messages are read before the failure shows.
  void Send(const std::string& message);
  void Flush();

  // Appends the messages that have arrived. Returns false once the socket has closed, or has
  // carried something that is not a message.
  bool Receive(std::vector<std::string>& messages);

 private:
  Descriptor socket_;
  std::string incoming_;
  std::string outgoing_;
};

}  // namespace sluice::collective
