#include "bench/suite/tcp_baseline.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <system_error>
#include <thread>

#include "bench/suite/protobuf_baseline.h"
#include "core/status.h"

namespace sluice::bench {
namespace {

constexpr size_t kServerMemory = 256 * kMiB;

struct TcpHeader {
  uint64_t offset;
  uint64_t up;
  uint64_t down;
  uint64_t is_step;
};

absl::Status BaselineError(const char* what) {
  return Unavailable("the TCP baseline cannot ", what, ": ",
                     std::generic_category().message(errno));
}

sockaddr_in AddressOf(const HostPort& endpoint) {
  return {.sin_family = AF_INET,
          .sin_port = htons(endpoint.port),
          .sin_addr = {inet_addr(endpoint.host.c_str())}};
}

int WithoutDelay(int fd) {
  const int on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return fd;
}

bool SendAll(int fd, const void* data, size_t size, int flags = 0) {
  for (size_t done = 0; done < size;) {
    const ssize_t sent =
        send(fd, static_cast<const char*>(data) + done, size - done, flags | MSG_NOSIGNAL);
    if (sent <= 0) return false;
    done += sent;
  }
  return true;
}

bool ReceiveAll(int fd, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t received = recv(fd, static_cast<char*>(data) + done, size - done, MSG_WAITALL);
    if (received <= 0) return false;
    done += received;
  }
  return true;
}

bool ServeStep(int fd, size_t count, std::vector<float>& weights, std::vector<float>& next) {
  std::vector<float> gradient(256 * kKiB / sizeof(float));
  weights.resize(count);
  next.resize(count);
  for (size_t at = 0; at < count; at += gradient.size()) {
    const size_t piece = std::min(gradient.size(), count - at);
    if (!ReceiveAll(fd, gradient.data(), piece * sizeof(float))) return false;
    for (size_t i = 0; i < piece; ++i) next[at + i] = weights[at + i] - kRate * gradient[i];
    if (!SendAll(fd, &next[at], piece * sizeof(float))) return false;
  }
  weights.swap(next);
  return true;
}

void ServeSocket(int fd, const Buffer& memory) {
  std::vector<float> weights;
  std::vector<float> next;
  for (TcpHeader header{}; ReceiveAll(fd, &header, sizeof(header));) {
    if (header.offset > memory.size() ||
        std::max({header.up, header.down, uint64_t{1}}) > memory.size() - header.offset) {
      break;
    }
    if (header.is_step != 0) {
      if (!ServeStep(fd, header.up / sizeof(float), weights, next)) break;
      continue;
    }
    std::byte* data = memory.data() + header.offset;
    if (!ReceiveAll(fd, data, header.up) || !SendAll(fd, data, std::max<size_t>(header.down, 1)))
      break;
  }
  close(fd);
}

}  // namespace

absl::StatusOr<int> ServeTcp(const std::string& host) {
  ASSIGN_OR_RETURN(const Buffer memory, Buffer::Allocate(kServerMemory));
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in address = AddressOf({host, 0});
  socklen_t size = sizeof(address);
  if (bind(listener, reinterpret_cast<sockaddr*>(&address), size) != 0 ||
      listen(listener, 16) != 0 ||
      getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    return BaselineError("listen");
  }
  std::thread([listener, memory] {
    for (int fd; (fd = accept(listener, nullptr, nullptr)) >= 0;) {
      std::thread(ServeSocket, WithoutDelay(fd), memory).detach();
    }
  }).detach();
  return ntohs(address.sin_port);
}

absl::StatusOr<std::unique_ptr<TcpClient>> TcpClient::Connect(const HostPort& server, int sockets) {
  std::unique_ptr<TcpClient> client(new TcpClient(sockets));
  const sockaddr_in address = AddressOf(server);
  for (int i = 0; i < sockets; ++i) {
    const int fd = client->sockets_.emplace_back(WithoutDelay(socket(AF_INET, SOCK_STREAM, 0)));
    if (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0) {
      return BaselineError("connect");
    }
  }
  return client;
}

TcpClient::~TcpClient() {
  for (const int fd : sockets_) close(fd);
}

absl::Status TcpClient::Exchange(const Buffer& up, const Buffer& down) {
  std::atomic<bool> ok = true;
  const auto count = static_cast<int64_t>(sockets_.size());
  pool_.ParallelFor(count, 1, [&](int64_t i, int64_t) {
    TcpHeader header = {0, up.size() / count, down.size() / count, 0};
    header.offset = i * std::max(header.up, header.down);
    std::byte answer{};
    const int fd = sockets_[i];
    const bool done = SendAll(fd, &header, sizeof(header), header.up > 0 ? MSG_MORE : 0) &&
                      SendAll(fd, up.data() + i * header.up, header.up) &&
                      (header.down > 0 ? ReceiveAll(fd, down.data() + i * header.down, header.down)
                                       : ReceiveAll(fd, &answer, 1));
    if (!done) ok = false;
  });
  return ok ? absl::OkStatus() : BaselineError("exchange");
}

absl::Status TcpClient::Step(const Buffer& gradient, const Buffer& weights) {
  std::atomic<bool> ok = true;
  const size_t share = gradient.size() / sockets_.size();
  pool_.ParallelFor(2 * std::ssize(sockets_), 1, [&](int64_t task, int64_t) {
    const int64_t i = task / 2;
    const TcpHeader header = {0, share, share, 1};
    const bool done = task % 2 == 0 ? SendAll(sockets_[i], &header, sizeof(header), MSG_MORE) &&
                                          SendAll(sockets_[i], gradient.data() + i * share, share)
                                    : ReceiveAll(sockets_[i], weights.data() + i * share, share);
    if (!done) ok = false;
  });
  return ok ? absl::OkStatus() : BaselineError("step");
}

}  // namespace sluice::bench
