#include "core/socket_address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>

#include "core/status.h"
#include "core/text.h"

namespace sluice {

absl::StatusOr<SocketAddress> SocketAddress::Resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list)) {
    return Unavailable("cannot resolve ", Quote(host), ": ", gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  const addrinfo* best = list;
  while (best != nullptr && best->ai_family != AF_INET) best = best->ai_next;
  if (best == nullptr) best = list;
  SocketAddress address;
  address.size = best->ai_addrlen;
  std::memcpy(&address.storage, best->ai_addr, address.size);
  return address;
}

absl::StatusOr<Descriptor> SocketAddress::Open(int type) const {
  Descriptor fd(socket(storage.ss_family, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd.get() < 0) return SocketError("open a socket");
  return fd;
}

absl::Status SocketError(const std::string& what) {
  return Unavailable(what, ": ", std::generic_category().message(errno));
}

absl::StatusOr<Descriptor> StartConnecting(const std::string& host, int port) {
  ASSIGN_OR_RETURN(SocketAddress remote, SocketAddress::Resolve(host, port));
  ASSIGN_OR_RETURN(Descriptor fd, remote.Open(SOCK_STREAM));
  const int on = 1;
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  if (connect(fd.get(), remote.get(), remote.size) != 0 && errno != EINPROGRESS) {
    return SocketError(Cat("connect to ", host, " port ", port));
  }
  return fd;
}

}  // namespace sluice
