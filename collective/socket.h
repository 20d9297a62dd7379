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

// The address from which this host reaches `host`. Sends nothing.
absl::StatusOr<LocalAddress> AddressToward(const std::string& host);
// `name` is an interface, or one of this host's addresses or names.
absl::StatusOr<LocalAddress> AddressNamed(const std::string& name);

// All sockets below are non-blocking.

struct ListeningSocket {
  Descriptor socket;
  int port = 0;
};

absl::StatusOr<ListeningSocket> ListenOnFreePort(const std::string& address);

// A TCP connection that carries small messages, each after its size.
class MessageSocket {
 public:
  explicit MessageSocket(Descriptor socket);

  // Only starts to connect. A failure shows later, as a line that is closed.
  static absl::StatusOr<MessageSocket> Dial(const std::string& address, int port);

  int fd() const { return socket_.get(); }
  bool has_backlog() const { return !outgoing_.empty(); }

  // Keeps what the kernel does not take, for Flush. Errors are left for Receive to find, so that
  // the other end's last words are read first.
  void Send(const std::string& message);
  void Flush();

  // Appends the messages that have arrived. Returns false once the line is closed or garbled.
  bool Receive(std::vector<std::string>& messages);

 private:
  Descriptor socket_;
  std::string incoming_;
  std::string outgoing_;
};

}  // namespace sluice::collective
