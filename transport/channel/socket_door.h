#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "core/thread/timer.h"
#include "transport/socket_threads.h"

// How a data channel gets a TCP connection of its own through the port that gRPC has. The client
// sends a fixed prefix and a ticket that it got on an authenticated lane, and the server answers
// with one byte. No HTTP/2 or TLS connection begins with that prefix.
namespace sluice {

// The server's side. Thread-safe.
class SocketDoor {
 public:
  // Admits one connection, for as long as it exists.
  class Ticket {
   public:
    explicit Ticket(SocketDoor& door);
    Ticket(const Ticket&) = delete;
    ~Ticket();

    const std::string& secret() const { return secret_; }
    // The connection that has presented it, or null. No other is admitted afterwards.
    std::shared_ptr<Socket> Redeem();

   private:
    SocketDoor& door_;
    const std::string secret_;
  };

  // It must outlive its tickets.
  explicit SocketDoor(SocketThreads& threads) : threads_(threads) {}

  SocketThreads& threads() const { return threads_; }

  // Looks at the first bytes of a new connection. If they have the prefix, it takes the socket over
  // and returns true, whatever the ticket. Otherwise it leaves them unread.
  bool Take(int socket);

 private:
  SocketThreads& threads_;
  Mutex mutex_;
  // By secret. Null until the ticket is presented.
  std::map<std::string, std::shared_ptr<Socket>> tickets_ ABSL_GUARDED_BY(mutex_);
};

// The client's side. `address` is a numeric HOST:PORT. `done` runs once, on any thread, and gets
// null if the connection was not admitted within a few seconds.
void PresentTicket(SocketThreads& threads, Timer& timer, const std::string& address,
                   const std::string& ticket, std::function<void(std::shared_ptr<Socket>)> done);

}  // namespace sluice
