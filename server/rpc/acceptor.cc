#include "server/rpc/acceptor.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
// After the C library's headers, so that the two agree on what they both define.
#include <linux/tcp.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <system_error>

#include "core/log.h"
#include "core/socket_address.h"
#include "core/status.h"
#include "core/thread/clock.h"

namespace sluice {
namespace {

// An IPv4 or IPv6 address. The port is at the same place in both.
union IpAddress {
  sockaddr any;
  sockaddr_in v4;
  sockaddr_in6 v6;
};

bool IsWildcard(const IpAddress& address) {
  return address.any.sa_family == AF_INET ? address.v4.sin_addr.s_addr == INADDR_ANY
                                          : IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr);
}

absl::StatusOr<std::vector<IpAddress>> AddressesOf(const std::string& host) {
  ASSIGN_OR_RETURN(const std::vector<SocketAddress> found,
                   SocketAddress::ResolveAll(host, 0, kPatienceForNameServer));
  std::vector<IpAddress> addresses(found.size());
  for (size_t i = 0; i < found.size(); ++i)
    std::memcpy(&addresses[i], &found[i].storage, sizeof(IpAddress));
  if (std::none_of(addresses.begin(), addresses.end(), IsWildcard)) return addresses;
  // The second can be bound only where the first cannot, on a host without IPv6.
  return std::vector<IpAddress>{{.v6 = {.sin6_family = AF_INET6}}, {.v4 = {.sin_family = AF_INET}}};
}

// If `port` is 0, it becomes the one that the kernel chose. Accepted sockets inherit the options.
absl::StatusOr<Descriptor> BindAndListen(IpAddress address, int& port, int send_timeout_ms) {
  const bool is_v6 = address.any.sa_family == AF_INET6;
  socklen_t size = is_v6 ? sizeof address.v6 : sizeof address.v4;
  address.v4.sin_port = htons(port);
  Descriptor listener(socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const auto set = [&](int level, int option, int value) {
    return setsockopt(listener.get(), level, option, &value, sizeof value) == 0;
  };
  if (listener.get() < 0 || !set(SOL_SOCKET, SO_REUSEADDR, 1) ||
      !set(IPPROTO_TCP, TCP_NODELAY, 1) || (is_v6 && !set(IPPROTO_IPV6, IPV6_V6ONLY, 0)) ||
      bind(listener.get(), &address.any, size) != 0 || listen(listener.get(), INT_MAX) != 0 ||
      getsockname(listener.get(), &address.any, &size) != 0) {
    return Unavailable(std::generic_category().message(errno));
  }
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, send_timeout_ms);
  set(IPPROTO_TCP, TCP_DEFER_ACCEPT, /*seconds=*/1);
  port = ntohs(address.v4.sin_port);
  return listener;
}

// Whether the process has descriptors left for its checkpoints. The kernel gives out the lowest
// free number, so a high one means that all below it are in use.
bool LeavesSpareDescriptors(int newest) {
  constexpr rlim_t kSpare = 32;
  rlimit files = {};
  return getrlimit(RLIMIT_NOFILE, &files) != 0 ||
         newest + std::min(kSpare, files.rlim_cur / 4) < files.rlim_cur;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Acceptor>> Acceptor::Listen(const HostPort& endpoint,
                                                           absl::Duration send_timeout) {
  ASSIGN_OR_RETURN(const std::vector<IpAddress> addresses, AddressesOf(endpoint.host));
  const int timeout_ms = std::min<int64_t>(absl::ToInt64Milliseconds(send_timeout), INT_MAX);
  std::unique_ptr<Acceptor> acceptor(new Acceptor);
  acceptor->port_ = endpoint.port;
  absl::Status failure;
  for (const IpAddress& address : addresses) {
    absl::StatusOr<Descriptor> listener = BindAndListen(address, acceptor->port_, timeout_ms);
    failure = listener.status();
    if (listener.ok()) acceptor->listeners_.push_back(*std::move(listener));
  }
  if (acceptor->listeners_.empty()) return failure;
  acceptor->stop_ = Descriptor(eventfd(0, EFD_CLOEXEC));
  if (acceptor->stop_.get() < 0) return Unavailable(std::generic_category().message(errno));
  return acceptor;
}

Acceptor::~Acceptor() {
  // A forked child may still have the descriptors, and would keep the port.
  for (const Descriptor& listener : listeners_) shutdown(listener.get(), SHUT_RDWR);
  if (!thread_.joinable()) return;
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

void Acceptor::Start(Handler handler) {
  thread_ = std::thread([this, handler = std::move(handler)] { Run(handler); });
}

void Acceptor::Run(const Handler& handler) {
  std::vector<pollfd> watched = {{stop_.get(), POLLIN, 0}};
  for (const Descriptor& listener : listeners_) watched.push_back({listener.get(), POLLIN, 0});
  Deadline next_warning;
  while (poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0) {
    for (size_t i = 1; i < watched.size(); ++i) {
      if (watched[i].revents == 0) continue;
      const int socket = accept4(watched[i].fd, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      const int error = socket < 0 ? errno : 0;
      const bool spares = socket >= 0 && LeavesSpareDescriptors(socket);
      if (socket >= 0 && !(spares && handler(watched[i].fd, socket))) close(socket);
      if (spares || error == EAGAIN || error == ECONNABORTED || error == EINVAL) continue;
      if (Clock::now() > next_warning) {
        next_warning = After(absl::Minutes(1));
        LogWarning(Cat("cannot take more connections for now: ",
                       std::generic_category().message(error != 0 ? error : EMFILE),
                       "; raise the limit on open files (ulimit -n)"));
      }
      // The listener stays readable.
      if (socket < 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
}

}  // namespace sluice
