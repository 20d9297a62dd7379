#include "server/session/wait_queue.h"

#include <algorithm>

#include "core/status.h"

namespace sluice {
namespace {

absl::Status GaveUp() { return Cancelled("the client gave up"); }

}  // namespace

absl::Status WaitQueue::Park(std::string topic, Waiter waiter) {
  MutexLock lock(mutex_);
  RETURN_IF_ERROR(closed_);
  if (waiter.call->cancelled) return GaveUp();
  auto& own = clients_[waiter.call->caller.client];
  if (entries_.size() >= kMaxWaiting && own.size() >= kReservedPerClient) {
    return ResourceExhausted(entries_.size(), " requests are waiting, which is the server's limit");
  }
  Key key(std::move(topic), ++parked_);
  const Timer::Id alarm = timer_.Schedule(std::min(waiter.call->deadline, waiter.look_again),
                                          [this, key] { Expire(key); });
  own.emplace(waiter.call->id, key);
  entries_.emplace(std::move(key), Entry{std::move(waiter), alarm});
  return absl::OkStatus();
}

std::vector<WaitQueue::Waiter> WaitQueue::Take(const std::string& topic) {
  std::vector<Waiter> taken;
  MutexLock lock(mutex_);
  if (entries_.empty()) return taken;
  auto next = entries_.lower_bound({topic, 0});
  while (next != entries_.end() && next->first.first == topic) taken.push_back(Remove(next++));
  return taken;
}

void WaitQueue::Wake(const std::string& topic) {
  for (const Waiter& waiter : Take(topic)) waiter.resume(waiter.call);
}

std::vector<WaitQueue::Waiter> WaitQueue::TakeIf(
    absl::FunctionRef<bool(const std::string&, const Call&)> matches) {
  std::vector<Waiter> taken;
  MutexLock lock(mutex_);
  for (auto next = entries_.begin(); next != entries_.end();) {
    const auto entry = next++;
    if (matches(entry->first.first, *entry->second.waiter.call)) taken.push_back(Remove(entry));
  }
  return taken;
}

void WaitQueue::WakeAllNames() {
  const auto is_name = [](const std::string& topic, const Call&) {
    return !topic.starts_with('\n');
  };
  for (const Waiter& waiter : TakeIf(is_name)) waiter.resume(waiter.call);
}

void WaitQueue::Fail(const std::string& topic, const absl::Status& why) {
  for (const Waiter& waiter : Take(topic)) waiter.call->Finish(why);
}

void WaitQueue::Cancel(Call& call) {
  CallPtr cancelled;
  {
    MutexLock lock(mutex_);
    call.cancelled = true;
    const auto own = clients_.find(call.caller.client);
    if (own == clients_.end()) return;
    // Another attempt at the same call may be waiting too.
    for (auto found = own->second.lower_bound({call.id, Key()}); cancelled == nullptr;) {
      if (found == own->second.end() || found->first != call.id) return;
      const auto entry = entries_.find((found++)->second);
      if (entry->second.waiter.call.get() == &call) cancelled = Remove(entry).call;
    }
  }
  cancelled->Finish(GaveUp());
}

void WaitQueue::Fail(const std::function<bool(const Call&)>& matches, const absl::Status& why) {
  const auto fails = [&](const std::string&, const Call& call) { return matches(call); };
  for (const Waiter& waiter : TakeIf(fails)) waiter.call->Finish(why);
}

void WaitQueue::Close(const absl::Status& why) {
  {
    MutexLock lock(mutex_);
    closed_ = why;
  }
  Fail([](const Call&) { return true; }, why);
}

size_t WaitQueue::size() const {
  MutexLock lock(mutex_);
  return entries_.size();
}

WaitQueue::Waiter WaitQueue::Remove(Entries::iterator entry) {
  timer_.Cancel(entry->second.alarm);
  const Call& call = *entry->second.waiter.call;
  const auto own = clients_.find(call.caller.client);
  own->second.erase({call.id, entry->first});
  if (own->second.empty()) clients_.erase(own);
  return std::move(entries_.extract(entry).mapped().waiter);
}

void WaitQueue::Expire(const Key& key) {
  Waiter waiter;
  {
    MutexLock lock(mutex_);
    auto found = entries_.find(key);
    if (found == entries_.end()) return;
    waiter = Remove(found);
  }
  if (waiter.look_again < waiter.call->deadline) return waiter.resume(waiter.call);
  waiter.call->Finish(waiter.explain(*waiter.call));
}

}  // namespace sluice
