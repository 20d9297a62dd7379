#pragma once

#include <atomic>
#include <ostream>

namespace sluice {

// Where a server stands in its clients' list. A count of 0 is unknown.
struct alignas(8) Seat {
  bool known() const { return count != 0; }
  bool operator==(const Seat&) const = default;

  friend std::ostream& operator<<(std::ostream& out, Seat seat) {
    return out << "number " << seat.index << " of " << seat.count;
  }

  int index = 0;
  int count = 0;
};

// A server's seat, which its options or its first writer settle for good. Thread-safe.
class SettledSeat {
 public:
  explicit SettledSeat(Seat seat) : seat_(seat) {}

  Seat get() const { return seat_; }
  // Does nothing if it is settled already.
  void Settle(Seat seat) {
    Seat unknown;
    seat_.compare_exchange_strong(unknown, seat);
  }

 private:
  std::atomic<Seat> seat_;
};

}  // namespace sluice
