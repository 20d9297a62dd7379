#include "core/memory/memory_budget.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

thread_local MemoryBudget::Funds current_funds;

uint64_t Surplus(uint64_t bytes, uint64_t over) { return bytes - std::min(bytes, over); }

}  // namespace

MemoryBudget::Lease& MemoryBudget::Lease::operator=(Lease&& other) noexcept {
  std::swap(state_, other.state_);
  std::swap(bytes_, other.bytes_);
  return *this;
}

MemoryBudget::Lease::~Lease() {
  if (state_ != nullptr) state_->taken -= bytes_;
}

void MemoryBudget::Reservation::Release() {
  const uint64_t bytes = bytes_.exchange(0);
  state_->reserved -= bytes;
  state_->taken -= bytes;
}

absl::Status MemoryBudget::Reservation::Grow(uint64_t bytes, uint64_t margin) {
  RETURN_IF_ERROR(state_->Take(bytes, margin));
  state_->reserved += bytes;
  bytes_ += bytes;
  return absl::OkStatus();
}

uint64_t MemoryBudget::Reservation::Draw(uint64_t most) {
  uint64_t had = bytes_;
  while (!bytes_.compare_exchange_weak(had, Surplus(had, most))) {
  }
  return std::min(had, most);
}

MemoryBudget::Spending::Spending(Funds funds) : outer_(std::exchange(current_funds, funds)) {}

MemoryBudget::Spending::~Spending() { current_funds = outer_; }

MemoryBudget::Funds MemoryBudget::Spending::current() { return current_funds; }

uint64_t MemoryBudget::MachineBytes() {
  uint64_t bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  for (const char* file :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    if (uint64_t limit = 0; std::ifstream(file) >> limit) bytes = std::min(bytes, limit);
  }
  return bytes;
}

absl::Status MemoryBudget::State::Take(uint64_t bytes, uint64_t margin) {
  if (bytes == 0) return absl::OkStatus();
  uint64_t before = taken;
  do {
    if (bytes > Surplus(Surplus(limit, before), margin)) {
      return ResourceExhausted("the server needs ", FormatBytes(bytes), " more but has used ",
                               FormatBytes(before), " of ", FormatBytes(limit),
                               "; raise --max-memory or add servers");
    }
  } while (!taken.compare_exchange_weak(before, before + bytes));
  return absl::OkStatus();
}

absl::Status MemoryBudget::Charge(uint64_t bytes, uint64_t margin) const {
  const Funds funds = current_funds;
  const Reservation* any = funds.first != nullptr ? funds.first : funds.second;
  if (any == nullptr || any->state_ != state_) return state_->Take(bytes, margin);
  const uint64_t own = funds.first != nullptr ? funds.first->Draw(bytes) : 0;
  const uint64_t shared = funds.second != nullptr ? funds.second->Draw(bytes - own) : 0;
  const uint64_t rest = bytes - own - shared;
  if (absl::Status status = state_->Take(rest, margin); !status.ok() && funds.promised) {
    state_->taken += rest;
  } else if (!status.ok()) {
    if (own != 0) funds.first->bytes_ += own;
    if (shared != 0) funds.second->bytes_ += shared;
    return status;
  }
  state_->reserved -= own + shared;
  return absl::OkStatus();
}

absl::StatusOr<MemoryBudget::Lease> MemoryBudget::Hold(uint64_t bytes) const {
  RETURN_IF_ERROR(Charge(bytes));
  Lease lease;
  lease.state_ = state_;
  lease.bytes_ = bytes;
  return lease;
}

uint64_t MemoryBudget::used() const { return Surplus(state_->taken, state_->reserved); }

uint64_t MemoryBudget::free() const { return Surplus(state_->limit, state_->taken); }

absl::StatusOr<Buffer> MemoryBudget::Allocate(size_t size) const {
  struct Charged {
    Charged(MemoryBudget from, Buffer bytes) : budget(std::move(from)), buffer(std::move(bytes)) {}
    ~Charged() { budget.Refund(buffer.size()); }

    MemoryBudget budget;
    Buffer buffer;
  };
  RETURN_IF_ERROR(Charge(size));
  absl::StatusOr<Buffer> buffer = Buffer::Allocate(size);
  if (!buffer.ok()) {
    Refund(size);
    return buffer;
  }
  auto owner = std::make_shared<Charged>(*this, *std::move(buffer));
  return Buffer(owner->buffer.data(), size, Place::Host(), owner);
}

}  // namespace sluice
