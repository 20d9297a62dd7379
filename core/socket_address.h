#pragma once

#include <sys/socket.h>

#include <string>

#include "absl/status/statusor.h"
#include "core/descriptor.h"

namespace sluice {

struct SocketAddress {
  // Prefers IPv4, since Gloo needs every rank to choose the same family. A name may take long.
  static absl::StatusOr<SocketAddress> Resolve(const std::string& host, int port);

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
