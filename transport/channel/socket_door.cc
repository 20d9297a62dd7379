#include "transport/channel/socket_door.h"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <string_view>
#include <utility>

#include "core/endpoint.h"
#include "core/hash.h"
#include "core/socket_address.h"
#include "core/status.h"

namespace sluice {
namespace {

// The line ends make an HTTP server refuse it at once.
constexpr std::string_view kTicketPrefix = "\x89SLUICE\r\n\r\n";
constexpr size_t kSecretBytes = 16;
constexpr char kAdmitted = '\x89';
constexpr absl::Duration kPatienceForDoor = absl::Seconds(3);

std::string NewSecret() {
  const std::array<uint64_t, 2> random = {RandomId(), RandomId()};
  return {reinterpret_cast<const char*>(random.data()), kSecretBytes};
}

absl::StatusOr<std::shared_ptr<Socket>> ConnectToDoor(SocketThreads& threads,
                                                      const std::string& address) {
  ASSIGN_OR_RETURN(const HostPort door, ParseHostPort(address));
  ASSIGN_OR_RETURN(Descriptor fd, StartConnecting(door.host, door.port));
  return threads.Adopt(std::move(fd));
}

void AwaitAdmission(const std::shared_ptr<Socket>& socket,
                    const std::function<void(bool admitted)>& done) {
  socket->WhenReadable([socket, done] {
    char answer = 0;
    if (recv(socket->fd(), &answer, 1, 0) < 0 && errno == EAGAIN)
      return AwaitAdmission(socket, done);
    done(answer == kAdmitted);
  });
}

}  // namespace

SocketDoor::Ticket::Ticket(SocketDoor& door) : door_(door), secret_(NewSecret()) {
  MutexLock lock(door_.mutex_);
  door_.tickets_[secret_] = nullptr;
}

SocketDoor::Ticket::~Ticket() { Redeem(); }

std::shared_ptr<Socket> SocketDoor::Ticket::Redeem() {
  MutexLock lock(door_.mutex_);
  const auto listed = door_.tickets_.extract(secret_);
  return listed ? listed.mapped() : nullptr;
}

bool SocketDoor::Take(int socket) {
  std::array<char, kTicketPrefix.size() + kSecretBytes> bytes;
  const ssize_t size = recv(socket, bytes.data(), bytes.size(), MSG_PEEK);
  const std::string_view first(bytes.data(), std::max<ssize_t>(size, 0));
  if (!first.starts_with(kTicketPrefix)) return false;
  Descriptor owned(socket);
  MutexLock lock(mutex_);
  const auto ticket = tickets_.find(std::string(first.substr(kTicketPrefix.size())));
  if (ticket == tickets_.end() || ticket->second != nullptr) return true;
  ticket->second = threads_.Adopt(std::move(owned)).value_or(nullptr);
  if (ticket->second != nullptr && recv(socket, bytes.data(), bytes.size(), 0) == size)
    send(socket, &kAdmitted, 1, MSG_NOSIGNAL);
  return true;
}

void PresentTicket(SocketThreads& threads, Timer& timer, const std::string& address,
                   const std::string& ticket, std::function<void(std::shared_ptr<Socket>)> done) {
  const std::shared_ptr<Socket> socket = ConnectToDoor(threads, address).value_or(nullptr);
  if (socket == nullptr) return done(nullptr);
  // Whoever sets it decides whether the attempt has failed.
  const auto decided = std::make_shared<std::atomic<bool>>(false);
  timer.Schedule(After(kPatienceForDoor), [weak = std::weak_ptr(socket), decided] {
    const std::shared_ptr<Socket> late = weak.lock();
    if (late != nullptr && !decided->exchange(true)) late->Shutdown();
  });
  auto finish = [socket, decided, done = std::move(done)](bool admitted) {
    done(!decided->exchange(true) && admitted ? socket : nullptr);
  };
  socket->WhenWritable([socket, request = Cat(kTicketPrefix, ticket), finish] {
    // A new connection has room for all of it.
    const ssize_t sent = send(socket->fd(), request.data(), request.size(), MSG_NOSIGNAL);
    sent == std::ssize(request) ? AwaitAdmission(socket, finish) : finish(false);
  });
}

}  // namespace sluice
