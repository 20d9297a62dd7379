#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "sluice/buffer.h"

namespace sluice {

// Counts bytes against a limit, so that a server refuses work before the kernel would kill it.
// Thread-safe. Copies share one count.
class MemoryBudget {
  struct State;

 public:
  // Bytes that stay charged until this is destroyed, for memory that does not come from Allocate.
  class Lease {
   public:
    Lease() = default;
    Lease(Lease&& other) noexcept { *this = std::move(other); }
    Lease& operator=(Lease&& other) noexcept;
    ~Lease();

   private:
    friend class MemoryBudget;

    std::shared_ptr<State> state_;
    uint64_t bytes_ = 0;
  };

  // Room that is kept free, until it is spent or this is destroyed. Only a Spending can use it.
  // Thread-safe.
  class Reservation {
   public:
    explicit Reservation(const MemoryBudget& budget) : state_(budget.state_) {}
    Reservation(const Reservation&) = delete;
    ~Reservation() { Release(); }

    uint64_t bytes() const { return bytes_; }
    // Fails with RESOURCE_EXHAUSTED unless `margin` would still be free afterwards.
    absl::Status Grow(uint64_t bytes, uint64_t margin = 0);
    // Moves up to `bytes` here from another reservation of the same budget.
    void TakeFrom(Reservation& other, uint64_t bytes) { bytes_ += other.Draw(bytes); }
    void Release();

   private:
    friend class MemoryBudget;

    uint64_t Draw(uint64_t most);

    const std::shared_ptr<State> state_;
    std::atomic<uint64_t> bytes_ = 0;
  };

  // What a thread's charges draw on before they take free room.
  struct Funds {
    Reservation* first = nullptr;
    Reservation* second = nullptr;
    // The work has been promised to succeed. So no charge fails, even if the reservations were too
    // small and the limit is passed.
    bool promised = false;
  };

  // While it lives, this thread's charges draw on `funds`. Work that is shared with other threads
  // passes current() on to them.
  class Spending {
   public:
    explicit Spending(Funds funds);
    Spending(const Spending&) = delete;
    ~Spending();

    static Funds current();

   private:
    const Funds outer_;
  };

  explicit MemoryBudget(uint64_t limit = UINT64_MAX) : state_(std::make_shared<State>(limit)) {}

  // Returns the size of the machine's memory, or the container's limit if that is lower.
  static uint64_t MachineBytes();

  // Counts `bytes`. If that would leave less than `margin` free, it counts nothing and fails with
  // RESOURCE_EXHAUSTED.
  absl::Status Charge(uint64_t bytes, uint64_t margin = 0) const;
  void Refund(uint64_t bytes) const { state_->taken -= bytes; }
  absl::StatusOr<Lease> Hold(uint64_t bytes) const;

  // Allocates host memory that is charged until its last reference drops.
  absl::StatusOr<Buffer> Allocate(size_t size) const;

  // What is charged, without the reservations.
  uint64_t used() const;
  // What is neither charged nor reserved.
  uint64_t free() const;
  uint64_t limit() const { return state_->limit; }

 private:
  struct State {
    explicit State(uint64_t bytes) : limit(bytes) {}

    absl::Status Take(uint64_t bytes, uint64_t margin);

    const uint64_t limit;
    // Charged or reserved.
    std::atomic<uint64_t> taken = 0;
    std::atomic<uint64_t> reserved = 0;
  };

  std::shared_ptr<State> state_;
};

}  // namespace sluice
