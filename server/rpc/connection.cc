#include "server/rpc/connection.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/descriptor.h"
#include "core/endpoint.h"

namespace sluice {
namespace {

// The kernel's count includes the bytes of HTTP/2 and TLS around the messages, which gRPC drops.
// These are upper estimates of them.
constexpr uint64_t kFramingOfCall = kKiB;
constexpr uint64_t kFramingOfMessage = 128;
constexpr uint64_t kBytesPerFramingByte = 128;
constexpr double kPingBytesPerSecond = 256;

// The bytes that this process has read from a socket. It is high by what arrives meanwhile,
// and never low, which would lose track of a delivered message.
uint64_t BytesReadFrom(int socket) {
  tcp_info info = {};
  socklen_t size = sizeof info;
  int unread = 0;
  if (ioctl(socket, FIONREAD, &unread) != 0 ||
      getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) {
    return 0;
  }
  return info.tcpi_bytes_received - std::min<uint64_t>(info.tcpi_bytes_received, unread);
}

}  // namespace

std::string PeerOf(int socket) {
  sockaddr_storage address = {};
  socklen_t size = sizeof address;
  if (getpeername(socket, reinterpret_cast<sockaddr*>(&address), &size) != 0) return "";
  std::array<char, INET6_ADDRSTRLEN> host = {};
  const auto& v4 = reinterpret_cast<const sockaddr_in&>(address);
  const auto& v6 = reinterpret_cast<const sockaddr_in6&>(address);
  if (address.ss_family == AF_INET) {
    inet_ntop(AF_INET, &v4.sin_addr, host.data(), host.size());
    return HostPort{host.data(), ntohs(v4.sin_port)}.ToString();
  }
  if (address.ss_family != AF_INET6) return "";
  const bool is_v4 = IN6_IS_ADDR_V4MAPPED(&v6.sin6_addr);
  inet_ntop(is_v4 ? AF_INET : AF_INET6, &v6.sin6_addr.s6_addr[is_v4 ? 12 : 0], host.data(),
            host.size());
  return HostPort{host.data(), ntohs(v6.sin6_port)}.ToString();
}

Connection::Connection(int socket, std::string peer, std::shared_ptr<MemoryAccount> account)
    : socket_(socket), peer_(std::move(peer)), account_(std::move(account)) {
  account_->Adjust(kBytesOfConnection);
}

Connection::~Connection() {
  MutexLock lock(mutex_);
  End();
}

// What is left then belonged to calls that ended early. Others than writers are not believed in
// that, since gRPC serves reflection without a lane.
void Connection::OnLaneEnded() {
  if (--lanes_ == 0 && may_write_) released_all_ = true;
}

void Connection::OnAuthenticated(bool may_write) {
  authenticated_ = true;
  if (may_write) may_write_ = true;
  released_ += kFramingOfCall;
}

void Connection::OnDelivered(uint64_t message_bytes) {
  released_ += message_bytes + message_bytes / kBytesPerFramingByte +
               (authenticated_ ? kFramingOfMessage : 0);
  // Whoever gets a large message charges for it next, and it must not count twice.
  if (message_bytes > kMiB && incoming_ > 4 * kMiB) Measure();
}

// The client answers with updates of its window.
void Connection::OnWritten(uint64_t message_bytes) {
  if (message_bytes >= 16 * kKiB) released_ += message_bytes / kBytesPerFramingByte / 8;
}

bool Connection::Measure() {
  MutexLock lock(mutex_);
  if (ended_) return false;
  // Taken first, so that the kernel's count covers all of it.
  uint64_t released = released_.exchange(0);
  const bool released_all = released_all_.exchange(false) && lanes_ == 0;
  const uint64_t read = is_open() ? BytesReadFrom(socket_) : 0;
  if (read == 0 && !is_open()) {
    End();
    return false;
  }
  const absl::Duration elapsed = Since(std::exchange(measured_, Clock::now()));
  if (authenticated_)
    released += static_cast<uint64_t>(absl::ToDoubleSeconds(elapsed) * kPingBytesPerSecond);
  const uint64_t held = incoming_ + std::max(read, bytes_read_) - bytes_read_;
  bytes_read_ = std::max(read, bytes_read_);
  SetIncoming(released_all ? 0 : held - std::min(held, released));
  return true;
}

void Connection::AddUnreadCall(const std::shared_ptr<Refuse>& refuse) {
  MutexLock lock(mutex_);
  if (unread_calls_.size() == unread_calls_.capacity()) {
    std::erase_if(unread_calls_, [](const auto& weak) { return weak.expired(); });
    unread_calls_.reserve(2 * unread_calls_.size());
  }
  unread_calls_.push_back(refuse);
}

bool Connection::RefuseUnreadCalls(const absl::Status& why) {
  std::vector<std::weak_ptr<Refuse>> calls;
  {
    MutexLock lock(mutex_);
    calls.swap(unread_calls_);
  }
  bool any = false;
  for (const std::weak_ptr<Refuse>& weak : calls) {
    if (const std::shared_ptr<Refuse> refuse = weak.lock()) any |= (*refuse)(why);
  }
  MutexLock lock(mutex_);
  if (any) SetIncoming(0);
  return any;
}

void Connection::Cut() {
  MutexLock lock(mutex_);
  if (ended_) return;
  End();
  if (!is_open()) return;
  // A copy stays this socket even if gRPC closes its own descriptor meanwhile.
  const Descriptor copy(fcntl(socket_, F_DUPFD_CLOEXEC, 0));
  const int socket = copy.get() >= 0 ? copy.get() : socket_;
  if (PeerOf(socket) != peer_) return;
  // Otherwise the kernel would go on offering the unsent bytes to a frozen client.
  const linger at_once = {.l_onoff = 1, .l_linger = 0};
  setsockopt(socket, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  shutdown(socket, SHUT_RDWR);
}

void Connection::SetIncoming(uint64_t bytes) {
  account_->Adjust(static_cast<int64_t>(bytes - incoming_.exchange(bytes)));
}

void Connection::End() {
  if (std::exchange(ended_, true)) return;
  SetIncoming(0);
  account_->Adjust(-static_cast<int64_t>(kBytesOfConnection));
  account_->Close();
}

}  // namespace sluice
