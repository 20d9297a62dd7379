#include "server/rpc/memory_account.h"

#include <utility>

#include "core/status.h"

namespace sluice {

MemoryAccount::Entry::Entry(std::shared_ptr<MemoryAccount> account, bool protects)
    : account_(std::move(account)), protects_(protects) {
  if (protects_) ++account_->protections_;
}

MemoryAccount::Entry::~Entry() {
  account_->Adjust(-static_cast<int64_t>(overhead_));
  if (pinned_ != 0) account_->pinned_ -= pinned_;
  if (lent_ != 0) account_->lent_ -= lent_;
  if (protects_) --account_->protections_;
}

absl::Status MemoryAccount::Entry::Charge(uint64_t bytes, uint64_t overdraft) {
  RETURN_IF_ERROR(account_->budget_.ChargeOverhead(bytes, overdraft));
  account_->overhead_ += bytes;
  overhead_ += bytes;
  return absl::OkStatus();
}

void MemoryAccount::Entry::Add(uint64_t bytes) {
  account_->Adjust(static_cast<int64_t>(bytes));
  overhead_ += bytes;
}

void MemoryAccount::Entry::Pin(uint64_t bytes) {
  if (bytes == 0) return;
  account_->pinned_ += bytes;
  account_->last_used_ = std::chrono::steady_clock::now();
  pinned_ += bytes;
}

void MemoryAccount::Entry::Lend(uint64_t bytes) {
  Pin(bytes);
  account_->lent_ += bytes;
  lent_ += bytes;
}

void MemoryAccount::Adjust(int64_t bytes) {
  bytes > 0 ? budget_.AddOverhead(bytes) : budget_.RefundOverhead(-bytes);
  overhead_ += bytes;
}

std::shared_ptr<void> MemoryAccount::Lend(std::shared_ptr<void> data, uint64_t pinned,
                                          uint64_t overhead) {
  // The data goes first, so the account never shows less than the client still holds.
  struct Loan {
    Loan(std::shared_ptr<MemoryAccount> account, std::shared_ptr<void> lent)
        : entry(std::move(account), /*protects=*/false), data(std::move(lent)) {}

    Entry entry;
    std::shared_ptr<void> data;
  };
  auto loan = std::make_shared<Loan>(shared_from_this(), std::move(data));
  loan->entry.Lend(pinned);
  loan->entry.Add(overhead);
  return loan;
}

bool MemoryAccount::AddBreaker(std::function<void()> breaker, uint64_t overhead) {
  constexpr size_t kMostBreakers = 256;
  MutexLock lock(mutex_);
  if (evicted_at_ || breakers_.size() == kMostBreakers) return false;
  breakers_.push_back(std::move(breaker));
  lane_overhead_ += overhead;
  return true;
}

void MemoryAccount::Evict() {
  std::vector<std::function<void()>> breakers;
  {
    MutexLock lock(mutex_);
    if (evicted_at_) return;
    evicted_at_ = std::chrono::steady_clock::now();
    breakers.swap(breakers_);
  }
  for (const std::function<void()>& breaker : breakers) breaker();
}

std::optional<MemoryAccount::RealTime> MemoryAccount::evicted_at() const {
  MutexLock lock(mutex_);
  return evicted_at_;
}

}  // namespace sluice
