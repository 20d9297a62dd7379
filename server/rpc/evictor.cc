#include "server/rpc/evictor.h"

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

namespace sluice {
namespace {

// Memory that has not come back this long after an eviction is held by something else.
constexpr std::chrono::seconds kEvictionTakesAtMost(2);
// What a connection itself counts comes back a little after its account has gone.
constexpr std::chrono::milliseconds kClosingTakesAtMost(250);

}  // namespace

std::shared_ptr<Evictor> Evictor::For(const MemoryBudget& budget) {
  auto evictor = std::make_shared<Evictor>(budget);
  budget.set_reclaim([weak = std::weak_ptr(evictor)](const MemoryBudget::Shortfall& shortfall) {
    if (const std::shared_ptr<Evictor> self = weak.lock()) self->Reclaim(shortfall);
  });
  return evictor;
}

void Evictor::set_on_wait(OnWait on_wait) {
  MutexLock lock(mutex_);
  on_wait_ = std::move(on_wait);
}

std::shared_ptr<MemoryAccount> Evictor::NewAccount() {
  auto account = std::make_shared<MemoryAccount>(budget_);
  MutexLock lock(mutex_);
  if (accounts_.size() == accounts_.capacity()) {
    std::erase_if(accounts_, [](const auto& weak) { return weak.expired(); });
    accounts_.reserve(2 * accounts_.size());
  }
  accounts_.push_back(account);
  return account;
}

bool Evictor::Evict(const MemoryBudget::Shortfall& shortfall, bool what_it_can) {
  struct Candidate {
    MemoryAccount* account;
    uint64_t bytes;
    double byte_seconds;
  };
  const auto now = std::chrono::steady_clock::now();
  // A read that still runs has no account yet. It gets one before it leaves this count.
  uint64_t within_reach = budget_.yielding_bytes();
  // Overhead within its allowance takes no room, so freeing it would give none.
  const uint64_t excess = budget_.excess_overhead();
  const std::vector<std::shared_ptr<MemoryAccount>> accounts = Accounts();
  std::vector<Candidate> candidates;
  uint64_t coming = 0;
  uint64_t overhead = 0;
  for (const std::shared_ptr<MemoryAccount>& account : accounts) {
    const auto evicted_at = account->evicted_at();
    if (evicted_at ? now - *evicted_at > kEvictionTakesAtMost : !account->evictable()) continue;
    const uint64_t pinned = account->pinned();
    const uint64_t bytes = pinned + std::min(account->overhead_with_lanes(), excess);
    within_reach += pinned;
    overhead += bytes - pinned;
    if (evicted_at) {
      coming += bytes;
    } else if (bytes > 0) {
      const std::chrono::duration<double> held = now - account->last_used();
      candidates.push_back({account.get(), bytes, (held.count() + 0.1) * bytes});
    }
  }
  // Asked last, because memory that has left an account is free by now.
  const uint64_t needed = shortfall();
  const bool enough = within_reach + std::min(overhead, excess) >= needed;
  if (!enough && !what_it_can) return false;
  std::sort(candidates.begin(), candidates.end(),
            [](const Candidate& a, const Candidate& b) { return a.byte_seconds > b.byte_seconds; });
  for (size_t i = 0; i < candidates.size() && coming < needed; ++i) {
    candidates[i].account->Evict();
    coming += candidates[i].bytes;
  }
  return enough;
}

void Evictor::Reclaim(const MemoryBudget::Shortfall& shortfall) {
  auto progress_at = std::chrono::steady_clock::now();
  std::optional<std::chrono::steady_clock::time_point> hope_at;
  // A trainer is never evicted. But it can have an answer, and push, before the thread that sent
  // that answer has let go of it.
  uint64_t lent = 0;
  for (const std::shared_ptr<MemoryAccount>& account : Accounts()) lent += account->lent();
  if (lent >= shortfall()) hope_at = progress_at;
  ++waiting_;
  for (uint64_t least = UINT64_MAX;;) {
    const bool coming = Evict(shortfall, /*what_it_can=*/false);
    const uint64_t missing = shortfall();
    const auto now = std::chrono::steady_clock::now();
    if (coming) hope_at = now;
    if (missing < least) progress_at = now;
    least = std::min(least, missing);
    if (missing == 0 || !hope_at || now - *hope_at > kClosingTakesAtMost ||
        now - progress_at > kEvictionTakesAtMost)
      break;
    {
      MutexLock lock(mutex_);
      if (on_wait_) on_wait_(waiting_);
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  --waiting_;
}

std::vector<std::shared_ptr<MemoryAccount>> Evictor::Accounts() {
  std::vector<std::shared_ptr<MemoryAccount>> accounts;
  MutexLock lock(mutex_);
  for (const std::weak_ptr<MemoryAccount>& weak : accounts_) {
    if (auto account = weak.lock()) accounts.push_back(std::move(account));
  }
  return accounts;
}

}  // namespace sluice
