#include "core/socket_address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cerrno>
#include <cstring>
#include <memory>
#include <system_error>

#include "absl/time/clock.h"
#include "core/status.h"
#include "core/text.h"
#include "core/thread/clock.h"

namespace sluice {

absl::StatusOr<std::vector<SocketAddress>> SocketAddress::ResolveAll(const std::string& host,
                                                                     int port,
                                                                     absl::Duration patience) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const Deadline deadline = After(patience);
  while (const int error = getaddrinfo(host.c_str(), Cat(port).c_str(), &hints, &list)) {
    if (error != EAI_AGAIN || Clock::now() >= deadline)
      return Unavailable("cannot resolve ", Quote(host), ": ", gai_strerror(error));
    absl::SleepFor(absl::Milliseconds(100));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  std::vector<SocketAddress> all;
  for (const addrinfo* next = list; next != nullptr; next = next->ai_next) {
    SocketAddress& address = all.emplace_back();
    address.size = next->ai_addrlen;
    std::memcpy(&address.storage, next->ai_addr, address.size);
  }
  return all;
}

absl::StatusOr<SocketAddress> SocketAddress::Resolve(const std::string& host, int port,
                                                     absl::Duration patience) {
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> all, ResolveAll(host, port, patience));
  for (const SocketAddress& address : all) {
    if (address.storage.ss_family == AF_INET) return address;
  }
  return all[0];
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
