#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "core/memory/block_pool.h"
#include "sluice/buffer.h"

namespace sluice {

// Counts bytes against a limit, so that a server refuses work before the kernel would kill it.
// Thread-safe. Copies share one count.
//
// Besides data it counts overhead, such as calls, connections and network buffers. The first
// kOverheadAllowance of that is on top of the limit, and the rest takes room from data. Freed
// buffers are kept for reuse only while they fit in the room that nothing else uses.
class MemoryBudget {
  struct State;

 public:
  static constexpr uint64_t kOverheadAllowance = 24 * kMiB;

  // Returns how many bytes must still be freed for a charge to fit.
  using Shortfall = std::function<uint64_t()>;
  // Tries to bring a shortfall to 0, and returns when it is or cannot be. It runs on the thread
  // that charges, which may hold any lock.
  using Reclaim = std::function<void(const Shortfall&)>;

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
    // Fails with RESOURCE_EXHAUSTED unless `margin` would still be free afterwards. With a margin,
    // the room is taken to be optional, and nothing is reclaimed for it.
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
    // The work gives way to others, as a reader's does. Its charges reclaim nothing, and leave the
    // room that is being reclaimed.
    bool yields = false;
  };

  // While it lives, this thread's charges draw on `funds`.
  class Spending {
   public:
    explicit Spending(Funds funds) : funds_(funds), outer_(Enter(this)) {}
    Spending(const Spending&) = delete;
    ~Spending();

    static Funds current();
    // Lets another thread charge as the one that made this does, for work that they share.
    class Delegate {
     public:
      void Run(absl::FunctionRef<void()> work) const;

     private:
      Spending* const spending_ = innermost_;
    };

   private:
    friend class MemoryBudget;

    // Returns the one before.
    static Spending* Enter(Spending* spending);
    void AddYielding(const std::shared_ptr<State>& state, uint64_t bytes);
    void EndYielding();

    static thread_local Spending* innermost_;

    const Funds funds_;
    // Its share of that budget's yielding_bytes(), until the thread's funds change.
    Mutex mutex_;
    std::shared_ptr<State> yielding_in_ ABSL_GUARDED_BY(mutex_);
    uint64_t yielding_ ABSL_GUARDED_BY(mutex_) = 0;
    Spending* const outer_;
  };

  explicit MemoryBudget(uint64_t limit = UINT64_MAX) : state_(std::make_shared<State>(limit)) {}

  // Returns the size of the machine's memory, or the limit of this process's control group if that
  // is lower.
  static uint64_t MachineBytes();

  // Call it before any other thread uses the budget.
  void set_reclaim(Reclaim reclaim) const { state_->reclaim = std::move(reclaim); }

  // Counts `bytes`. If that would leave less than `margin` free even after reclaiming, it counts
  // nothing and fails with RESOURCE_EXHAUSTED.
  absl::Status Charge(uint64_t bytes, uint64_t margin = 0) const;
  void Refund(uint64_t bytes) const { state_->taken -= bytes; }
  absl::StatusOr<Lease> Hold(uint64_t bytes) const;

  // Fails in the same way if the overhead would take the count more than `overdraft` past the
  // limit.
  absl::Status ChargeOverhead(uint64_t bytes, uint64_t overdraft = 0) const;
  // For overhead that exists already, and so cannot be refused.
  void AddOverhead(uint64_t bytes) const;
  void RefundOverhead(uint64_t bytes) const { state_->overhead -= bytes; }

  // Allocates host memory that is charged until its last reference drops.
  absl::StatusOr<Buffer> Allocate(size_t size) const;

  // What is charged, without the reservations.
  uint64_t used() const;
  // What is neither charged nor reserved.
  uint64_t free() const;
  uint64_t limit() const { return state_->limit; }
  // How far the count is past the limit.
  uint64_t overdrawn() const;
  // The overhead beyond its allowance.
  uint64_t excess_overhead() const { return state_->excess_overhead(); }
  // What work that yields has allocated while it still runs.
  uint64_t yielding_bytes() const { return state_->yielding; }
  // Adds to that, until the result is dropped, memory that other work may be about to let go of.
  std::shared_ptr<void> CountAsYielding(uint64_t bytes) const;
  // How many charges have ended their reclaiming.
  uint64_t reclaims() const { return state_->past_reclaims; }
  // Whether work that yields may have been refused for a reclaim's sake, since reclaims() gave
  // that.
  bool ReclaimedSince(uint64_t count) const { return state_->wanted > 0 || reclaims() != count; }
  BlockPool::Usage pool_usage() const { return state_->pool.usage(); }

 private:
  struct State {
    explicit State(uint64_t bytes) : limit(bytes) {}

    uint64_t excess_overhead() const;
    bool TryTake(uint64_t bytes, uint64_t margin);
    absl::Status Take(uint64_t bytes, uint64_t margin, bool reclaims);
    absl::Status NoRoomFor(uint64_t bytes) const;
    // Frees the idle blocks for which there is no room any more.
    void TrimPool();

    const uint64_t limit;
    // Charged or reserved.
    std::atomic<uint64_t> taken = 0;
    std::atomic<uint64_t> reserved = 0;
    std::atomic<uint64_t> overhead = 0;
    // What the charges that are now reclaiming will take.
    std::atomic<uint64_t> wanted = 0;
    // Rises before `wanted` falls.
    std::atomic<uint64_t> past_reclaims = 0;
    std::atomic<uint64_t> yielding = 0;
    Reclaim reclaim;
    BlockPool pool{BlockPool::HostOptions()};
  };

  // As Charge, but leaves the pool alone.
  absl::Status Count(uint64_t bytes, uint64_t margin) const;
  // For sizes that no pool keeps.
  absl::StatusOr<Buffer> AllocateSmall(size_t size) const;

  std::shared_ptr<State> state_;
};

}  // namespace sluice
