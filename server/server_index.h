#pragma once

#include <atomic>
#include <ostream>

namespace sluice {

// Where a server stands in its clients' list. A count of 0 is unknown.
struct alignas(8) ServerIndex {
  bool known() const { return count != 0; }
  bool operator==(const ServerIndex&) const = default;

  friend std::ostream& operator<<(std::ostream& out, ServerIndex seat) {
    return out << "number " << seat.index << " of " << seat.count;
  }

  int index = 0;
  int count = 0;
};

// A server's seat, which its options or its first writer settle for good. Thread-safe.
class SettledIndex {
 public:
  explicit SettledIndex(ServerIndex seat) : seat_(seat) {}

  ServerIndex get() const { return seat_; }
  // Does nothing if it is settled already.
  void Settle(ServerIndex seat) {
    ServerIndex unknown;
    seat_.compare_exchange_strong(unknown, seat);
  }

 private:
  std::atomic<ServerIndex> seat_;
};

}  // namespace sluice
