#include "server/rpc/metrics_server.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <list>
#include <system_error>
#include <vector>

#include "absl/strings/str_split.h"
#include "core/endpoint.h"
#include "core/socket_address.h"
#include "core/status.h"
#include "core/thread/mutex.h"

namespace sluice {
namespace {

constexpr size_t kMostRequestBytes = 16384;
// The oldest makes room, so connections that stay silent cannot shut a scraper out.
constexpr size_t kMostScrapes = 32;
constexpr absl::Duration kScrapeTimeout = absl::Seconds(10);

std::string LastSocketError() { return std::generic_category().message(errno); }

std::string HttpHead(const char* status, size_t body_bytes) {
  return Cat("HTTP/1.1 ", status, "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n",
             "Content-Length: ", body_bytes, "\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n");
}

// At a name's first IPv4 address, or else its first.
absl::StatusOr<Descriptor> ListenForHttp(const std::string& text) {
  ASSIGN_OR_RETURN(const HostPort endpoint, ParseHostPort(text));
  ASSIGN_OR_RETURN(SocketAddress address,
                   SocketAddress::Resolve(endpoint.host, endpoint.port, kPatienceForNameServer));
  ASSIGN_OR_RETURN(Descriptor listener, address.Open(SOCK_STREAM));
  const int on = 1;
  if (setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      bind(listener.get(), address.get(), address.size) != 0 ||
      listen(listener.get(), SOMAXCONN) != 0) {
    return Unavailable(LastSocketError());
  }
  return listener;
}

// One connection, for one request.
class Scrape {
 public:
  explicit Scrape(Descriptor socket) : socket_(std::move(socket)) {}

  pollfd Interest() const {
    return {socket_.get(), static_cast<int16_t>(response_ ? POLLOUT : POLLIN), 0};
  }
  bool late() const { return Clock::now() > deadline_; }

  // Reads or writes what it can. Returns whether there is more to do.
  bool Advance(const MetricsServer::Page& page) {
    if (response_) {
      const ssize_t count =
          send(socket_.get(), response_->data() + sent_, response_->size() - sent_, MSG_NOSIGNAL);
      if (count < 0) return errno == EAGAIN;
      sent_ += count;
      return sent_ < response_->size();
    }
    std::array<char, 4096> bytes;
    const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    response_ = AnswerHttp(request_.append(bytes.data(), count), page);
    return true;
  }

 private:
  const Descriptor socket_;
  const Deadline deadline_ = After(kScrapeTimeout);
  std::string request_;
  std::optional<std::string> response_;
  size_t sent_ = 0;
};

void AcceptScrape(const Descriptor& listener, std::list<Scrape>& scrapes) {
  Descriptor accepted(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC));
  if (accepted.get() < 0) {
    // Out of descriptors, the listener stays readable.
    return std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  if (scrapes.size() == kMostScrapes) scrapes.pop_front();
  scrapes.emplace_back(std::move(accepted));
}

}  // namespace

std::optional<std::string> AnswerHttp(std::string_view request, const MetricsServer::Page& page) {
  if (request.find("\r\n\r\n") == std::string::npos && request.find("\n\n") == std::string::npos) {
    if (request.size() < kMostRequestBytes) return std::nullopt;
    return HttpHead("431 Request Header Fields Too Large", 0);
  }
  const std::vector<std::string> words =
      absl::StrSplit(std::string(request.substr(0, request.find('\n'))), ' ');
  if (words.size() != 3) return HttpHead("400 Bad Request", 0);
  if (words[0] != "GET" && words[0] != "HEAD") return HttpHead("405 Method Not Allowed", 0);
  const bool found = words[1] == "/metrics" || words[1].starts_with("/metrics?");
  const std::string body = found ? page() : "The metrics are at /metrics.\n";
  return HttpHead(found ? "200 OK" : "404 Not Found", body.size()) +
         (words[0] == "GET" ? body : "");
}

absl::StatusOr<std::unique_ptr<MetricsServer>> MetricsServer::Start(const std::string& listen,
                                                                    Page page) {
  absl::StatusOr<Descriptor> listener = ListenForHttp(listen);
  if (!listener.ok()) return Annotate(listener.status(), "cannot serve metrics on ", listen);
  Descriptor stop(eventfd(0, EFD_CLOEXEC));
  if (stop.get() < 0) return Unavailable("cannot serve metrics: ", LastSocketError());
  return std::make_unique<MetricsServer>(*std::move(listener), std::move(stop), std::move(page));
}

MetricsServer::MetricsServer(Descriptor listener, Descriptor stop, Page page)
    : listener_(std::move(listener)),
      stop_(std::move(stop)),
      page_(std::move(page)),
      thread_([this] { Serve(); }) {}

MetricsServer::~MetricsServer() {
  eventfd_write(stop_.get(), 1);
  thread_.join();
}

int MetricsServer::port() const {
  sockaddr_in6 address = {};  // The port is in the same place for IPv4.
  socklen_t size = sizeof address;
  getsockname(listener_.get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin6_port);
}

void MetricsServer::Serve() const {
  std::list<Scrape> scrapes;
  while (true) {
    std::vector<pollfd> events = {{stop_.get(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
    for (const Scrape& scrape : scrapes) events.push_back(scrape.Interest());
    poll(events.data(), events.size(), scrapes.empty() ? -1 : 1000);
    if (events[0].revents != 0) return;
    auto scrape = scrapes.begin();
    for (size_t i = 2; i < events.size(); ++i) {
      const bool goes_on = (events[i].revents == 0 || scrape->Advance(page_)) && !scrape->late();
      scrape = goes_on ? std::next(scrape) : scrapes.erase(scrape);
    }
    if (events[1].revents != 0) AcceptScrape(listener_, scrapes);
  }
}

}  // namespace sluice
