#pragma once

#include <atomic>
#include <ostream>

namespace sluice {

// A server's position in its clients' list of servers. A count of 0 is unknown.
struct alignas(8) ServerIndex {
  bool known() const { return count != 0; }
  bool operator==(const ServerIndex&) const = default;

  friend std::ostream& operator<<(std::ostream& out, ServerIndex server) {
    return out << "number " << server.index << " of " << server.count;
  }

  int index = 0;
  int count = 0;
};

// A server's own index, which its options or its first writer settle for good. Thread-safe.
class SettledIndex {
 public:
  explicit SettledIndex(ServerIndex server) : index_(server) {}

  ServerIndex get() const { return index_; }
  // Does nothing if it is settled already.
  void Settle(ServerIndex server) {
    ServerIndex unknown;
    index_.compare_exchange_strong(unknown, server);
  }

 private:
  std::atomic<ServerIndex> index_;
};

}  // namespace sluice
