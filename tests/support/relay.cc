#include "tests/support/relay.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <stdexcept>
#include <utility>
#include <vector>

namespace sluice::test {
namespace {

sockaddr_in LoopbackAddress(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

// One socket, and what waits to be written to it.
struct RelayEnd {
  int fd = -1;
  std::string unsent;
};

void AcceptPair(int listener, int target, std::vector<RelayEnd>& ends) {
  const int near = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
  const int far = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in address = LoopbackAddress(target);
  const bool connected =
      connect(far, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
  for (const int fd : {near, far}) {
    const int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    connected ? ends.push_back({fd}) : static_cast<void>(close(fd));
  }
}

}  // namespace

Relay::Relay(int target_port) : target_(target_port) {
  listener_ = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address = LoopbackAddress(0);
  socklen_t size = sizeof(address);
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(listener_, generic, size) != 0 || listen(listener_, 64) != 0 ||
      getsockname(listener_, generic, &size) != 0) {
    throw std::runtime_error("the relay cannot listen");
  }
  port_ = ntohs(address.sin_port);
  thread_ = std::thread([this] { Run(); });
}

Relay::~Relay() {
  stop_ = true;
  thread_.join();
  close(listener_);
}

std::string Relay::address() const { return "127.0.0.1:" + std::to_string(port_); }

void Relay::Cut() {
  cut_ = true;
  cut_.wait(true);
}

void Relay::Run() {
  std::vector<RelayEnd> ends;  // In pairs: the client's socket, then the target's.
  uint64_t last_cut = 0;
  while (!stop_) {
    if (cut_ || (cut_every_ != 0 && passed_ - last_cut > cut_every_)) {
      for (const RelayEnd& end : ends) close(end.fd);
      ends.clear();
      last_cut = passed_;
      ++cuts_;
      drop_replies_ = cut_ = false;
      cut_.notify_all();
    }
    std::vector<pollfd> polled;
    for (size_t i = 0; i < ends.size(); ++i) {
      const int events =
          (ends[i ^ 1].unsent.empty() ? POLLIN : 0) | (ends[i].unsent.empty() ? 0 : POLLOUT);
      polled.push_back({frozen_ ? -1 : ends[i].fd, static_cast<short>(events)});
    }
    polled.push_back({listener_, POLLIN});
    poll(polled.data(), polled.size(), 2);
    for (size_t i = 0; i < ends.size() && !frozen_; ++i) {
      RelayEnd& end = ends[i];
      if (end.fd < 0 || polled[i].revents == 0) continue;
      if ((polled[i].revents & POLLOUT) != 0) {
        const ssize_t sent =
            send(end.fd, end.unsent.data(), end.unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent > 0) end.unsent.erase(0, sent);
      }
      if (polled[i].revents == POLLOUT) continue;
      std::array<char, 65536> bytes;
      const ssize_t size = read(end.fd, bytes.data(), bytes.size());
      if (size <= 0) {
        for (const size_t k : {i, i ^ 1}) close(std::exchange(ends[k].fd, -1));
      } else if (i % 2 == 0 || !drop_replies_) {
        ends[i ^ 1].unsent.append(bytes.data(), size);
        passed_ += size;
      }
    }
    if (polled.back().revents != 0) AcceptPair(listener_, target_, ends);
  }
  for (const RelayEnd& end : ends) close(end.fd);
}

}  // namespace sluice::test
