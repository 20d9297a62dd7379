#include "collective/socket.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstring>

#include "core/endpoint.h"
#include "core/loopback.h"
#include "core/socket_address.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice::collective {
namespace {

constexpr uint32_t kMaxMessageBytes = 1 << 20;

std::string NumericHost(const sockaddr* address) {
  char text[NI_MAXHOST] = "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text, sizeof(text), nullptr, 0, NI_NUMERICHOST);
  return text;
}

// Returns this host's addresses, with those of IPv4 first.
std::vector<LocalAddress> LocalAddresses() {
  std::vector<LocalAddress> all;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return all;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      all.push_back({NumericHost(entry->ifa_addr), entry->ifa_name});
    }
  }
  freeifaddrs(list);
  return all;
}

}  // namespace

absl::StatusOr<LocalAddress> AddressToward(const std::string& host) {
  ASSIGN_OR_RETURN(SocketAddress remote, SocketAddress::Resolve(host, 1, kPatienceForNameServer));
  ASSIGN_OR_RETURN(const Descriptor probe, remote.Open(SOCK_DGRAM));
  SocketAddress local;
  if (connect(probe.get(), remote.get(), remote.size) != 0 ||
      getsockname(probe.get(), local.get(), &local.size) != 0) {
    return SocketError(Cat("find a route to ", Quote(host)));
  }
  const std::string address = NumericHost(local.get());
  for (const LocalAddress& own : LocalAddresses()) {
    if (own.address == address) return own;
  }
  return LocalAddress{address, "unknown"};
}

absl::StatusOr<LocalAddress> AddressNamed(const std::string& name) {
  const std::vector<LocalAddress> all = LocalAddresses();
  for (const LocalAddress& own : all) {
    if (own.interface == name) return own;
  }
  absl::StatusOr<SocketAddress> resolved = SocketAddress::Resolve(name, 0);
  std::string choices;
  for (const LocalAddress& own : all) {
    if (resolved.ok() && own.address == NumericHost(resolved->get())) return own;
    choices += Cat(choices.empty() ? "" : ", ", own.interface, " (", own.address, ")");
  }
  return InvalidArgument("this host has no interface or address ", Quote(name), "; it has ",
                         choices);
}

std::string ListenAddressFor(const std::string& endpoint) {
  const absl::StatusOr<HostPort> parsed = ParseHostPort(endpoint);
  if (!parsed.ok() || IsLoopbackHost(parsed->host)) return endpoint;
  absl::StatusOr<SocketAddress> resolved =
      SocketAddress::Resolve(parsed->host, parsed->port, kPatienceForNameServer);
  if (!resolved.ok() || !IsLoopbackHost(NumericHost(resolved->get()))) return endpoint;
  return HostPort{"0.0.0.0", parsed->port}.ToString();
}

absl::StatusOr<ListeningSocket> ListenOnFreePort(const std::string& address) {
  ASSIGN_OR_RETURN(SocketAddress local, SocketAddress::Resolve(address, 0));
  ASSIGN_OR_RETURN(Descriptor fd, local.Open(SOCK_STREAM));
  if (bind(fd.get(), local.get(), local.size) != 0 || listen(fd.get(), SOMAXCONN) != 0 ||
      getsockname(fd.get(), local.get(), &local.size) != 0) {
    return SocketError(Cat("listen on ", address));
  }
  char port[NI_MAXSERV] = "0";
  getnameinfo(local.get(), local.size, nullptr, 0, port, sizeof(port), NI_NUMERICSERV);
  return ListeningSocket{std::move(fd), std::stoi(port)};
}

MessageSocket::MessageSocket(Descriptor socket) : socket_(std::move(socket)) {
  const int on = 1;
  setsockopt(fd(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
}

absl::StatusOr<MessageSocket> MessageSocket::Dial(const std::string& address, int port) {
  ASSIGN_OR_RETURN(Descriptor fd, StartConnecting(address, port));
  return MessageSocket(std::move(fd));
}

void MessageSocket::Send(const std::string& message) {
  const auto size = static_cast<uint32_t>(message.size());
  outgoing_.append(reinterpret_cast<const char*>(&size), sizeof(size)).append(message);
  Flush();
}

void MessageSocket::Flush() {
  if (outgoing_.empty()) return;
  const ssize_t sent = send(fd(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL);
  if (sent > 0) outgoing_.erase(0, sent);
}

bool MessageSocket::Receive(std::vector<std::string>& messages) {
  bool open = true;
  char block[4096];
  while (incoming_.size() <= 2 * kMaxMessageBytes) {
    const ssize_t got = recv(fd(), block, sizeof(block), 0);
    if (got <= 0) {
      open = got < 0 && (errno == EAGAIN || errno == EINTR);
      break;
    }
    incoming_.append(block, got);
  }
  size_t used = 0;
  for (uint32_t size = 0; incoming_.size() - used >= sizeof(size); used += sizeof(size) + size) {
    std::memcpy(&size, incoming_.data() + used, sizeof(size));
    if (size > kMaxMessageBytes) return false;
    if (incoming_.size() - used - sizeof(size) < size) break;
    messages.push_back(incoming_.substr(used + sizeof(size), size));
  }
  incoming_.erase(0, used);
  return open;
}

}  // namespace sluice::collective
