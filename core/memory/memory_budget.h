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
 public:
  explicit MemoryBudget(uint64_t limit = UINT64_MAX) : state_(std::make_shared<State>(limit)) {}

  // Returns the size of the machine's memory, or the container's limit if that is lower.
  static uint64_t MachineBytes();

  // Counts `bytes`. If that would pass the limit, it counts nothing and fails with
  // RESOURCE_EXHAUSTED.
  absl::Status Charge(uint64_t bytes) const;
  void Refund(uint64_t bytes) const { state_->used -= bytes; }

  // Allocates host memory that is charged until its last reference drops.
  absl::StatusOr<Buffer> Allocate(size_t size) const;

  uint64_t used() const { return state_->used; }
  uint64_t limit() const { return state_->limit; }

 private:
  struct State {
    explicit State(uint64_t bytes) : limit(bytes) {}

    const uint64_t limit;
    std::atomic<uint64_t> used = 0;
  };

  std::shared_ptr<State> state_;
};

}  // namespace sluice
