#include "core/memory/memory_budget.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "core/cgroup.h"
#include "core/status.h"
#include "core/text.h"

namespace sluice {
namespace {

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
  RETURN_IF_ERROR(state_->Take(bytes, margin, /*reclaims=*/margin == 0));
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

thread_local MemoryBudget::Spending* MemoryBudget::Spending::innermost_ = nullptr;

MemoryBudget::Spending* MemoryBudget::Spending::Enter(Spending* spending) {
  if (innermost_ != nullptr) innermost_->EndYielding();
  return std::exchange(innermost_, spending);
}

MemoryBudget::Spending::~Spending() { Enter(outer_); }

MemoryBudget::Funds MemoryBudget::Spending::current() {
  return innermost_ != nullptr ? innermost_->funds_ : Funds();
}

void MemoryBudget::Spending::Delegate::Run(absl::FunctionRef<void()> work) const {
  Spending* const own = std::exchange(innermost_, spending_);
  work();
  innermost_ = own;
}

void MemoryBudget::Spending::AddYielding(const std::shared_ptr<State>& state, uint64_t bytes) {
  MutexLock lock(mutex_);
  if (yielding_in_ == nullptr) yielding_in_ = state;
  if (yielding_in_ != state) return;
  yielding_ += bytes;
  state->yielding += bytes;
}

void MemoryBudget::Spending::EndYielding() {
  if (!funds_.yields) return;
  MutexLock lock(mutex_);
  if (yielding_ != 0) std::exchange(yielding_in_, nullptr)->yielding -= std::exchange(yielding_, 0);
}

uint64_t MemoryBudget::MachineBytes() {
  const uint64_t bytes = static_cast<uint64_t>(sysconf(_SC_PHYS_PAGES)) * sysconf(_SC_PAGESIZE);
  return std::min(bytes, CgroupLimits::Read().memory_bytes.value_or(UINT64_MAX));
}

uint64_t MemoryBudget::State::excess_overhead() const {
  return Surplus(overhead, kOverheadAllowance);
}

bool MemoryBudget::State::TryTake(uint64_t bytes, uint64_t margin) {
  uint64_t before = taken;
  do {
    if (bytes > Surplus(Surplus(limit, before + excess_overhead()), margin)) return false;
  } while (!taken.compare_exchange_weak(before, before + bytes));
  return true;
}

absl::Status MemoryBudget::State::Take(uint64_t bytes, uint64_t margin, bool reclaims) {
  const bool yields = Spending::current().yields || !reclaims;
  if (bytes == 0 || TryTake(bytes, margin + (yields ? wanted.load() : 0))) return absl::OkStatus();
  if (yields || !reclaim || bytes > Surplus(limit, margin)) return NoRoomFor(bytes);
  wanted += bytes + margin;
  reclaim([&] { return Surplus(taken + excess_overhead() + bytes + margin, limit); });
  const bool fits = TryTake(bytes, margin);
  ++past_reclaims;
  wanted -= bytes + margin;
  return fits ? absl::OkStatus() : NoRoomFor(bytes);
}

absl::Status MemoryBudget::State::NoRoomFor(uint64_t bytes) const {
  const uint64_t for_writes = wanted;
  return ResourceExhausted("the server needs ", FormatBytes(bytes), " more but has used ",
                           FormatBytes(taken + excess_overhead()), " of ", FormatBytes(limit),
                           for_writes > 0 ? ", and writes wait for " + FormatBytes(for_writes) : "",
                           "; raise --max-memory or add servers");
}

// Reserved room counts as unused, because nothing is resident in it yet.
void MemoryBudget::State::TrimPool() {
  pool.Trim(Surplus(limit, Surplus(taken, reserved) + excess_overhead()));
}

absl::Status MemoryBudget::Charge(uint64_t bytes, uint64_t margin) const {
  RETURN_IF_ERROR(Count(bytes, margin));
  state_->TrimPool();
  return absl::OkStatus();
}

absl::Status MemoryBudget::ChargeOverhead(uint64_t bytes, uint64_t overdraft) const {
  State& state = *state_;
  if ((state.overhead += bytes) <= kOverheadAllowance) return absl::OkStatus();
  const Funds funds = Spending::current();
  const auto shortfall = [&] {
    const uint64_t count =
        state.taken + state.excess_overhead() + (funds.yields ? state.wanted.load() : 0);
    return std::min(Surplus(Surplus(count, state.limit), overdraft), state.excess_overhead());
  };
  if (shortfall() > 0 && !funds.yields && state.reclaim) state.reclaim(shortfall);
  if (shortfall() > 0 && !funds.promised) {
    state.overhead -= bytes;
    return state.NoRoomFor(bytes);
  }
  state.TrimPool();
  return absl::OkStatus();
}

void MemoryBudget::AddOverhead(uint64_t bytes) const {
  if ((state_->overhead += bytes) > kOverheadAllowance) state_->TrimPool();
}

absl::Status MemoryBudget::Count(uint64_t bytes, uint64_t margin) const {
  const Funds funds = Spending::current();
  const Reservation* any = funds.first != nullptr ? funds.first : funds.second;
  if (any == nullptr || any->state_ != state_) return state_->Take(bytes, margin, true);
  const uint64_t own = funds.first != nullptr ? funds.first->Draw(bytes) : 0;
  const uint64_t shared = funds.second != nullptr ? funds.second->Draw(bytes - own) : 0;
  const uint64_t rest = bytes - own - shared;
  if (absl::Status status = state_->Take(rest, margin, true); !status.ok() && funds.promised) {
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

std::shared_ptr<void> MemoryBudget::CountAsYielding(uint64_t bytes) const {
  state_->yielding += bytes;
  return {state_.get(), [state = state_, bytes](void*) { state->yielding -= bytes; }};
}

uint64_t MemoryBudget::used() const {
  return Surplus(state_->taken, state_->reserved) + excess_overhead();
}

uint64_t MemoryBudget::free() const { return Surplus(limit(), state_->taken + excess_overhead()); }

uint64_t MemoryBudget::overdrawn() const {
  return Surplus(state_->taken + excess_overhead(), limit());
}

absl::StatusOr<Buffer> MemoryBudget::AllocateSmall(size_t size) const {
  ASSIGN_OR_RETURN(Lease lease, Hold(size));
  auto* data = new std::byte[size];
  auto release = [lease = std::move(lease)](std::byte* bytes) { delete[] bytes; };
  return Buffer(data, size, Place::Host(), std::shared_ptr<void>(data, std::move(release)));
}

absl::StatusOr<Buffer> MemoryBudget::Allocate(size_t size) const {
  struct Charged {
    Charged(MemoryBudget from, Buffer bytes, size_t spare_bytes)
        : budget(std::move(from)), buffer(std::move(bytes)), spare(spare_bytes) {}
    ~Charged() {
      const size_t bytes = std::exchange(buffer, {}).size();
      budget.Refund(bytes);
      if (spare == 0) return;
      budget.RefundOverhead(spare);
      budget.state_->TrimPool();
    }

    MemoryBudget budget;
    Buffer buffer;
    size_t spare;  // Not 0 for a block of the budget's own pool.
  };
  if (size > 0 && size < BlockPool::kSmallestHostBytes) return AllocateSmall(size);
  RETURN_IF_ERROR(Count(size, 0));
  // A budget without a limit is often short-lived, so it shares the process's pool.
  const bool pooled = size > 0 && limit() != UINT64_MAX;
  size_t spare = 0;
  absl::StatusOr<Buffer> buffer =
      pooled ? state_->pool.Acquire(
                   size, (free() + Surplus(kOverheadAllowance, state_->overhead)) / 4, spare)
             : Buffer::Allocate(size);
  if (!buffer.ok()) {
    Refund(size);
    return buffer;
  }
  if (pooled) state_->overhead += spare;
  // Only now, so that the block that this buffer can reuse is not the one to go.
  state_->TrimPool();
  if (pooled && Spending::current().yields) Spending::innermost_->AddYielding(state_, size);
  auto owner = std::make_shared<Charged>(*this, *std::move(buffer), spare);
  return Buffer(owner->buffer.data(), size, Place::Host(), owner);
}

}  // namespace sluice
