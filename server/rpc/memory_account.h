#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/memory/memory_budget.h"
#include "core/thread/mutex.h"

namespace sluice {

// How far past its limit a full server goes, so that it still takes small calls and connections.
// The steps keep readers from using up what writers need.
inline constexpr uint64_t kOverdraftOfReaders = 2 * kMiB;
inline constexpr uint64_t kOverdraftOfLanes = 4 * kMiB;
inline constexpr uint64_t kOverdraftOfWriters = 8 * kMiB;

// What gRPC and the server keep for an idle socket, and for each call that is open on it.
inline constexpr uint64_t kBytesOfConnection = 24 * kKiB;
inline constexpr uint64_t kBytesOfLane = 40 * kKiB;

// The memory that a server holds for one link or one connection, and the way to get it back, which
// is to break the client's lanes. Thread-safe. The Evictor creates accounts.
class MemoryAccount : public std::enable_shared_from_this<MemoryAccount> {
 public:
  using RealTime = std::chrono::steady_clock::time_point;

  // A part of an account, which is given back when this is destroyed. Not thread-safe.
  class Entry {
   public:
    // While an entry that `protects` exists, the account is evicted only once it is closed.
    Entry(std::shared_ptr<MemoryAccount> account, bool protects);
    Entry(const Entry&) = delete;
    ~Entry();

    // As MemoryBudget::ChargeOverhead and AddOverhead.
    absl::Status Charge(uint64_t bytes, uint64_t overdraft);
    void Add(uint64_t bytes);
    // Notes that the client keeps data alive which is charged already.
    void Pin(uint64_t bytes);
    // The same, for data that is on its way to the client.
    void Lend(uint64_t bytes);

   private:
    const std::shared_ptr<MemoryAccount> account_;
    const bool protects_;
    uint64_t overhead_ = 0;
    uint64_t pinned_ = 0;
    uint64_t lent_ = 0;
  };

  explicit MemoryAccount(MemoryBudget budget) : budget_(std::move(budget)) {}

  std::shared_ptr<Entry> NewEntry(bool protects = false) {
    return std::make_shared<Entry>(shared_from_this(), protects);
  }
  // Changes the overhead without an entry. The changes must add up to 0 in the end.
  void Adjust(int64_t bytes);
  // Returns an owner of `data` that has `pinned` and `overhead` bytes in this account.
  std::shared_ptr<void> Lend(std::shared_ptr<void> data, uint64_t pinned, uint64_t overhead);

  // Has Evict call `breaker`, which frees `overhead` that other accounts hold. Returns false,
  // and does nothing, if the account is evicted or has too many.
  bool AddBreaker(std::function<void()> breaker, uint64_t overhead = 0);
  // The client is gone, though something may still hold its memory.
  void Close() { closed_ = true; }
  void Evict();

  bool evictable() const { return closed_ || protections_ == 0; }
  std::optional<RealTime> evicted_at() const;
  uint64_t overhead() const { return overhead_; }
  // The overhead, with what eviction would free in other accounts.
  uint64_t overhead_with_lanes() const { return overhead_ + (closed_ ? 0 : lane_overhead_.load()); }
  uint64_t pinned() const { return pinned_; }
  // The part of that which is in answers, and so leaves by itself.
  uint64_t lent() const { return lent_; }
  // When it was created, or last pinned something.
  RealTime last_used() const { return last_used_; }

 private:
  const MemoryBudget budget_;
  std::atomic<uint64_t> overhead_ = 0;
  std::atomic<uint64_t> lane_overhead_ = 0;
  std::atomic<uint64_t> pinned_ = 0;
  std::atomic<uint64_t> lent_ = 0;
  std::atomic<int> protections_ = 0;
  std::atomic<bool> closed_ = false;
  std::atomic<RealTime> last_used_ = std::chrono::steady_clock::now();

  mutable Mutex mutex_;
  std::vector<std::function<void()>> breakers_ ABSL_GUARDED_BY(mutex_);
  std::optional<RealTime> evicted_at_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace sluice
