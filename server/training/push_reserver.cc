#include "server/training/push_reserver.h"

#include <algorithm>

#include "core/status.h"
#include "core/text.h"
#include "params/sum.h"

namespace sluice {
namespace {

// All rooms together take at most this part of the limit, and leave as much free.
constexpr uint64_t kRoomsPartOfLimit = 4;

}  // namespace

absl::Status PushReserver::Reserve(const Caller& caller, Share& share) {
  // Such a push applies at once and nowhere else, so it may as well be refused then.
  if (options_.mode != Mode::kSync && caller.server_count <= 1) return absl::OkStatus();
  uint64_t needed = 0;
  uint64_t growth = 0;
  uint64_t payload = 0;
  for (const auto& [target, gradient] : share.contributions) {
    const UpdateCost cost = target->parameter()->CostOfUpdate(gradient);
    // Until a synchronous step is due, the other trainers' last answers still hold the values.
    needed += cost.scratch + (options_.mode != Mode::kSync ? cost.copy : 0);
    growth += cost.growth;
    payload += params::BytesOf(gradient);
  }
  share.funds = std::make_unique<MemoryBudget::Reservation>(budget_);
  MemoryBudget::Reservation& funds = *share.funds;
  if (const Room room = RoomOf(caller)) funds.TakeFrom(*room, needed + growth);
  // With plenty of memory, every id is taken to be new, which spares a search for those that are.
  const uint64_t plenty = budget_.limit() / 16 + options_.trainers * (payload + needed + growth);
  const bool assumes_new_rows =
      growth == 0 || funds.Grow(needed + growth - funds.bytes(), plenty).ok();
  for (const auto& [target, gradient] : share.contributions) {
    if (!target->is_table()) continue;
    const std::shared_ptr<Parameter> table = target->parameter();
    auto promise = table->PromiseRows(gradient, !assumes_new_rows, pool_);
    if (!promise.ok()) return Annotate(promise.status(), "push ", Quote(target->name()));
    if (*promise != nullptr) share.promises.push_back({table, *std::move(promise)});
  }
  return Annotate(funds.Grow(needed - std::min(needed, funds.bytes())), "push");
}

uint64_t PushReserver::Grant(const Caller& caller, uint64_t wanted) {
  if (wanted == 0 || caller.rank < 0) return 0;
  const uint64_t part = budget_.limit() / kRoomsPartOfLimit;
  wanted = std::min(wanted, part / options_.trainers / engines_);
  MutexLock lock(mutex_);
  Granted& granted = by_rank_[caller.rank];
  if (granted.room == nullptr || granted.client != caller.client) {
    granted = {caller.client, std::make_shared<MemoryBudget::Reservation>(budget_)};
  }
  MemoryBudget::Reservation& room = *granted.room;
  room.Grow(wanted - std::min(wanted, room.bytes()), part).IgnoreError();
  return room.bytes();
}

PushReserver::Room PushReserver::RoomOf(const Caller& caller) const {
  if (caller.server_count <= 1) return nullptr;
  MutexLock lock(mutex_);
  const auto found = by_rank_.find(caller.rank);
  const bool has_one = found != by_rank_.end() && found->second.client == caller.client;
  return has_one ? found->second.room : nullptr;
}

void PushReserver::Release(uint64_t client) {
  MutexLock lock(mutex_);
  std::erase_if(by_rank_, [client](const auto& entry) { return entry.second.client == client; });
}

}  // namespace sluice
