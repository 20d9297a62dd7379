#pragma once

#include <sys/socket.h>

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/descriptor.h"

namespace sluice {

// For a name that a process needs in order to start. In a container, the name server may be
// starting too.
inline constexpr absl::Duration kPatienceForNameServer = absl::Seconds(15);

struct SocketAddress {
  // Gives at least one. A name may take long. If the name server fails, as opposed to saying that
  // there is no such name, it is asked again for `patience`.
  static absl::StatusOr<std::vector<SocketAddress>> ResolveAll(const std::string& host, int port,
                                                               absl::Duration patience);
  // Prefers IPv4, since Gloo needs every rank to choose the same family.
  static absl::StatusOr<SocketAddress> Resolve(const std::string& host, int port,
                                               absl::Duration patience = absl::ZeroDuration());

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
  // A socket of its family that does not block.
  absl::StatusOr<Descriptor> Open(int type) const;

  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
};

// UNAVAILABLE, with the reason that errno gives.
absl::Status SocketError(const std::string& what);

// Starts a TCP connection that does not block and sends without delay. A failure may show only
// when the socket is used.
absl::StatusOr<Descriptor> StartConnecting(const std::string& host, int port);

}  // namespace sluice
